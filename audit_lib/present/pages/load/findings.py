"""The figures in the load page's sentences."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from audit_lib.measure.loads.activity import from_log
from audit_lib.measure.loads.joined import judged
from audit_lib.measure.points import Point, check_targets
from audit_lib.measure.points.alike import close
from audit_lib.measure.serving import Episode, GpuUse, Load, Server
from audit_lib.measure.traffic import Shape, Traffic
from audit_lib.present.pages.load.view import View, per_rank, words

_MATERIAL, _MUCH_PREFILL = 0.1, 0.25
_UNEVEN_GPUS = 0.2
# In a shorter log, the pauses are more likely those between benchmark runs.
_A_LONG_LOG_S = 2 * 3600


def answer(view: View) -> str:
    traffic, use, servers = view.traffic, view.serving.gpus, view.serving.servers
    said = []
    if view.point:
        said.append(f"{delivered(view.point)}.")
    elif view.scrape:
        said.append(f"{counted(view.scrape)}.")
    elif view.loads.points:
        said.append(words("answer.invalid"))
    if view.server and view.episode:
        said.append(scheduler(view.server, view.episode))
    if traffic and traffic.checks:
        said.append(f"{representative(traffic)}.")
    elif traffic and traffic.production:
        said.append(words("answer.production", shape=shape(traffic.production)))
    return " ".join(said) or words.first(
        "answer.otherwise",
        retractions=sum(server.retractions for server in servers),
        utilisation=use and utilisation(use),
        started=servers,
    )


def delivered(point: Point) -> str:
    means = {"TTFT": point.ttft.mean, "TPOT": point.tpot.mean}
    waits = [words("answer.wait", name=name, ms=ms) for name, ms in means.items() if ms]
    return words.first(
        "answer.delivered", load=point.load, rate=point.rate(), tokens=point.tokens, waits=waits
    )


def counted(window: Load) -> str:
    return words.first(
        "answer.counted",
        when=words.first("scheduler.scraped", since_start=window.since_start),
        requests=window.requests,
        tokens=window.output_tokens,
        hits=window.cache_hit_share,
    )


def under_load(server: Server, episode: Episode) -> dict[str, Any]:
    """The figures of 'Under load the server runs a batch of 170 with a queue of 40'."""
    load = episode.steady
    minutes = load.duration_s / 60 if episode.production else None
    batch, queue = ((n and round(n, 0 if n >= 10 else 1)) or None for n in (load.batch, load.queue))
    return {
        "minutes": minutes,
        "when": words.first("scheduler.when", minutes=minutes),
        "server": server.title,
        "holding": words.first(
            "scheduler.holding", batch=batch, queue=queue, each=per_rank(server.ranks)
        ),
    }


def scheduler(server: Server, episode: Episode) -> str:
    """From the same figures as the diagnosis."""
    figures, activity = under_load(server, episode), from_log(server, judged(episode))
    shares = {doing: getattr(activity, f"{doing}_share") for doing in words["doing"]}
    shares["prefill"] *= activity.prefill_share > _MUCH_PREFILL
    notable = sorted((d for d in shares if shares[d] >= _MATERIAL), key=lambda d: -shares[d])
    spent = [
        words.first(
            "scheduler.spent", first=not n, share=shares[d], doing=words[f"doing.{d}"], **figures
        )
        for n, d in enumerate(notable)
    ]
    return words(
        "scheduler.sentences",
        capped=activity.at_cap_share if activity.at_cap_share >= _MATERIAL else None,
        cap=server.max_running_requests,
        pool_full=activity.kv_limited_share if activity.kv_limited_share >= _MATERIAL else None,
        spent=spent,
        **figures,
    )


def representative(traffic: Traffic) -> str:
    shown = [check.matches for check in traffic.checks if check.production is not None]
    differing = [check.trait.lower() for check in traffic.checks if check.matches is False]
    if len(differing) > 2:
        differing[2:] = [words("representative.more", count=len(differing) - 2)]
    return words.first(
        f"representative.{traffic.verdict}",
        shown=len(shown),
        matching=shown.count(True),
        unchecked=shown.count(None),
        differing=differing,
    )


def shape(requests: Shape) -> str:
    return words.first(
        "answer.shape",
        requests=len(requests.requests),
        input=requests.input.mean,
        output=requests.output and requests.output.mean,
    )


def utilisation(use: GpuUse) -> str:
    shares = [device.utilisation for device in use.devices if device.utilisation is not None]
    low, high = min(shares, default=0), max(shares, default=0)
    return words.first(
        "answer.utilisation",
        uneven=high - low > _UNEVEN_GPUS,
        low=low,
        high=high,
        mean=use.utilisation,
        gpus=len(shares),
    )


def findings(view: View) -> Iterator[str]:
    for check in check_targets(view.point, view.loads.targets) if view.point else ():
        if check.met is False:
            figures = asdict(check) | {"statistic": check.statistic or "measured"}
            yield words("findings.missed", **figures)
    for server in view.serving.concurrent:
        if server is not view.server and server.main:
            yield scheduler(server, server.main)
    noticed: dict[str, list[str]] = {}
    for server in view.serving.servers:
        yield from _of_server(server)
        on_cpu = bool(server.settings and server.settings.device == "cpu")
        for notice in (one for one in server.notices if one.warns(on_cpu)):
            noticed.setdefault(notice.meaning, []).append(server.name)
    for meaning, names in noticed.items():
        yield words("findings.notice", names=sorted(set(names)), meaning=meaning)
    if use := view.serving.gpus:
        if view.point or view.episode:
            yield f"{utilisation(use)}."
        throttled = (device.throttled_share or 0 for device in use.devices)
        if slowed := [share for share in throttled if share >= _MATERIAL]:
            yield words("findings.throttled", gpus=len(slowed), share=max(slowed))


def _of_server(server: Server) -> Iterator[str]:
    if server.retractions:
        yield words("findings.retractions", name=server.name, count=server.retractions)
    if server.overall and server.main and len(server.episodes) > 1:
        idle, long_enough = server.overall.idle_share, server.overall.duration_s >= _A_LONG_LOG_S
        if long_enough and idle - server.main.whole.idle_share >= _MATERIAL:
            yield words("findings.pauses", name=server.name, idle=idle)
    cold = next((episode for episode in server.episodes if episode.kind == "cold"), None)
    peak = cold.whole.peak_in_flight if cold else 0
    alike = [one for one in server.loaded if close(one.whole.peak_in_flight, peak, _MATERIAL)]
    if cold and (warm := max(alike, key=lambda one: (one.kind == "warm", one.whole.duration_s))):
        first, later = cold.whole.output_tokens_per_s, warm.whole.output_tokens_per_s
        if first and later and first < (1 - _MATERIAL) * later:
            yield words("findings.cold", first=first, later=later)


def cautions(view: View) -> Iterator[str]:
    yield from (doubt.text for doubt in view.loads.doubts)
    yield from view.serving.notes
    yield from view.traffic.notes if view.traffic else ()
    yield from (warning for run in view.runs for warning in run.warnings)
    yield from view.point.notes if view.point else ()
    for point in view.loads.points:
        if point.invalid:
            yield words("findings.invalid", load=point.load, reason=point.invalid.rstrip("."))
