"""Which logged episode and which scrapes saw which point: by time, settings, lengths and load."""

import math
from collections.abc import Mapping, Sequence

from audit_lib.measure.points import Point
from audit_lib.measure.points.alike import changed_settings
from audit_lib.measure.serving import Episode, Load, Server
from audit_lib.measure.serving.episodes import WARM_IS_ENOUGH
from audit_lib.measure.serving.together import leading
from audit_lib.model.settings import ServerSettings

Seen = tuple[Server, Episode]

# Two figures describe one load while their ratio is within these.
_SAME_LOAD, _SAME_LENGTH_OF_RUN, _SAME_MIX = 1.5, 1.25, 3
_SAME_START_S = 5
# Mismatches add up as logarithms of ratios. These stand for the ones that are no ratio.
_OTHER_WARMTH, _OTHER_SETTINGS, _SAME_TIME = 0.1, 0.5, -10


def schedulers_of(point: Point | None, settings: ServerSettings, logged_ranks: int = 1) -> int:
    """How many schedulers share the point's load, over all replicas."""
    unified = settings.args and settings.role == "unified"
    copies = max(1, (point.gpus or 0) // settings.gpus) if point and unified else 1
    return max(settings.attn_dp * settings.replicas * copies, logged_ranks)


def same_server(point: Point, server: Server) -> bool:
    """False where the run's own reply shows another layout, cap or way of decoding than the log."""
    if not (point.server and server.settings) or point.server.settings.role != server.role:
        return True
    changed = changed_settings(point.server.settings, server.settings)
    traits = ("gpus", "attn_dp", "ep", "all_to_all", "speculation", "graphs_disabled")
    return not changed or (
        "max_running_requests" not in changed
        and all(getattr(point.server.settings, t) == getattr(server.settings, t) for t in traits)
    )


def match_episodes(points: Sequence[Point], servers: Sequence[Server]) -> dict[Point, list[Seen]]:
    """Each episode goes to the one point that it fits best. A point's best episode comes first."""
    found: dict[Point, list[tuple[float, Seen]]] = {}
    for server in leading(servers):
        for episode in server.loaded:
            beside = [one for one in leading(servers) if _worked_during(one, episode)]
            gaps = ((_mismatch(point, server, episode, beside), point) for point in points)
            gap, point = min(gaps, key=lambda pair: pair[0], default=(math.inf, None))
            if point and gap < math.inf:
                found.setdefault(point, []).append((gap, (server, episode)))
    return {point: _best_first(point, seen) for point, seen in found.items()}


def _best_first(point: Point, scored: list[tuple[float, Seen]]) -> list[Seen]:
    """A brief tail of a run fits its load as well as the run itself, and says much less."""
    most = max(episode.whole.total_tokens for _, (_, episode) in scored)

    def rank(gap: float, episode: Episode) -> tuple[bool, float, float]:
        whole_run = _ratio(episode.whole.duration_s, point.run_s or 0) <= _SAME_LENGTH_OF_RUN
        brief = episode.whole.total_tokens < WARM_IS_ENOUGH * most and not whole_run
        return brief, round(gap, 1), -episode.whole.total_tokens

    return [seen for _, seen in sorted(scored, key=lambda one: rank(one[0], one[1][1]))]


def _worked_during(server: Server, episode: Episode) -> bool:
    load = episode.whole
    return any(one.whole.overlap_s(load.start_s, load.end_s) for one in server.loaded)


def _ratio(one: float, other: float) -> float:
    return max(one / other, other / one) if one > 0 and other > 0 else math.inf


def _mismatch(point: Point, server: Server, episode: Episode, beside: Sequence[Server]) -> float:
    """Zero for a perfect fit, and infinite where the two cannot be the same load."""
    load, run_s = episode.whole, point.run_s
    if point.origin == "log":
        own = load.start_s in point.starts_s and server.files[0] == point.files[0]
        return 0 if own else math.inf
    if not same_server(point, server):
        return math.inf
    gap = _OTHER_WARMTH * (point.cold != (episode.kind == "cold"))
    if point.server and changed_settings(point.server.settings, server.settings):
        gap += _OTHER_SETTINGS
    length_gap = _ratio(load.duration_s, run_s) if run_s else 1
    gap += math.log(min(length_gap, 2))
    if run_s and any(load.overlap_s(at, at + run_s) > run_s / 2 for at in point.starts_s):
        return gap + _SAME_TIME
    both_phases = server.role == "unified"
    if both_phases and not _same_mix(point, load.input_tokens_per_s, load.output_tokens_per_s):
        return math.inf
    load_gap = _load_ratio(point, server, episode, beside)
    if load_gap > _SAME_LOAD:
        # A client that holds fewer requests than it was told to still gets what the server made.
        made = load.input_tokens_per_s if point.tokens == "input" else load.output_tokens_per_s
        no_other = len(server.loaded) == 1 or (run_s and length_gap <= _SAME_LENGTH_OF_RUN)
        if not (no_other and _ratio(made or 0, point.rate() or 0) < _SAME_LOAD):
            return math.inf
    return gap + math.log(min(load_gap, 2 * _SAME_LOAD))


def _load_ratio(point: Point, server: Server, episode: Episode, beside: Sequence[Server]) -> float:
    """A router may favour one replica, so that one may hold anything up to the whole load."""
    if not (requests := point.offered):
        return 1
    settings = point.settings or server.settings or ServerSettings({})
    schedulers = schedulers_of(point, settings, sum(one.ranks for one in beside) or server.ranks)
    least = requests * server.ranks / schedulers
    most = least * max(1, len(beside))
    held = episode.steady.in_flight, episode.whole.peak_in_flight
    return min(_ratio(one, min(max(one, least), most)) for one in held)


def _same_mix(point: Point, inputs: float | None, outputs: float | None) -> bool:
    """Whether a source saw about as many prompt tokens for each output token as the point has."""
    if not (inputs and outputs and point.input_tokens_per_s and point.output_tokens_per_s):
        return point.tokens == "output" or bool(inputs) or not outputs
    mix = point.input_tokens_per_s / point.output_tokens_per_s
    return _ratio(inputs / outputs, mix) <= _SAME_MIX


def match_scrapes(points: Sequence[Point], scrapes: Sequence[Load]) -> Mapping[Point, Load]:
    """The window that a point's own run lay in; without clocks, the one nearest it in tokens.

    One window may cover a whole sweep. Production traffic is judged at its busiest window.
    """
    found = {}
    for point in points:
        if point.counted:
            found[point] = point.counted
            continue
        covering = [one for one in scrapes if one.role != "prefill" and _may_cover(one, point)]
        if point.load_factor:
            covering.sort(key=lambda one: (one.since_start, -(one.output_tokens_per_s or 0)))
        else:
            made = (point.output_tokens_per_s or 0) * (point.run_s or 0)
            covering.sort(
                key=lambda one: (not began_with(one, point), _ratio(one.output_tokens or 0, made))
            )
        if covering:
            found[point] = covering[0]
    return found


def _may_cover(scrape: Load, point: Point) -> bool:
    """A log's clock may be in any time zone, so only a client's or a scrape's times are held
    against a scrape's."""
    start_s, run_s = scrape.start_s, point.run_s
    if start_s and scrape.duration_s and run_s and point.starts_s and point.origin != "log":
        return any(
            at < start_s + scrape.duration_s and start_s < at + run_s for at in point.starts_s
        )
    return scrape.since_start or _same_mix(point, scrape.prompt_tokens, scrape.output_tokens)


def began_with(scrape: Load, point: Point) -> bool:
    return any(abs(scrape.start_s - start_s) < _SAME_START_S for start_s in point.starts_s)
