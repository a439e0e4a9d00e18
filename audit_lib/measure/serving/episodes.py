"""A server's log as episodes of load, with probes, cold starts, ramps and drains set apart."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import polars as pl
from polars import col

from audit_lib.measure.serving.joining import Joined
from audit_lib.measure.serving.load import Load
from audit_lib.measure.serving.results import Episode, Server
from audit_lib.measure.serving.spans import account
from audit_lib.measure.serving.stretches import in_flight, load_between, timeline

_RAMPED_UP, _DRAINING = 0.5, 0.7
_LONGEST_RAMP_S = 120
_LONGEST_COLD_S = 1800
_PROBE_PREFILLS, _PROBE_TOKENS = 4, 256
_CHECKS_APART_S = 0.5
_FEW_LINES = 200_000
# A cold episode stands for the server only if no warm one did this share of its work.
WARM_IS_ENOUGH = 1 / 3
# Among episodes that did about as much work as the largest, the one under most load is taken.
_AS_MUCH_WORK = 0.8
_HOUR_S = 3600
_LEAST_LOADED_S = 1200
# A test client holds a fixed number of requests in flight, while real arrivals come and go.
_HELD, _FEWEST_HELD = 0.75, 4


def measure_server(log: Joined, benchmarked: bool) -> Server:
    """With a benchmark's results in the evidence, episodes stay apart, to be matched with them."""
    launch = log.launch
    server = Server(
        name="",
        files=log.files,
        role=log.role,
        settings=launch.settings,
        startup=launch.startup,
        ranks=log.ranks,
        ranks_logged=log.ranks_logged,
        max_running_requests=log.max_running_requests,
        logged_s=log.logged_s,
        resolution_s=launch.resolution_s,
        retracted=launch.retractions,
        balancedness=launch.balancedness.select(col("balancedness").mean()).item(),
        notices=launch.notices,
        accounted=account(log),
    )
    if not server.accounted:
        return server
    episodes = _episodes(server, from_start=launch.started_s is not None)
    if not benchmarked and _is_production(episodes, len(launch.flushes_s)):
        episodes = (_whole_log(server, episodes),)
    server = replace(server, episodes=episodes)
    if not server.loaded:
        return server
    main, lines = _most_telling(server.loaded), server.lines
    kept = [episode.whole for episode in server.loaded if episode.kind == "warm" or episode is main]
    everything = [episode.whole for episode in server.loaded]
    return replace(
        server,
        main=main,
        overall=main.whole if len(kept) == 1 else load_between(lines, server, *_extent(kept)),
        timeline=timeline(lines.filter(col("episode") > 0), server, *_extent(everything)),
    )


def _most_telling(episodes: list[Episode]) -> Episode:
    def standing(episode: Episode) -> float:
        return episode.whole.total_tokens * (WARM_IS_ENOUGH if episode.kind == "cold" else 1)

    most = max(map(standing, episodes))
    largest = [episode for episode in episodes if standing(episode) >= _AS_MUCH_WORK * most]
    return max(largest, key=lambda episode: episode.steady.in_flight)


def _is_production(episodes: tuple[Episode, ...], flushes: int) -> bool:
    """An hour or more of traffic, in which no one flushes the cache or holds the load fixed."""
    loaded = [episode for episode in episodes if episode.kind != "warmup"]
    if sum(episode.whole.duration_s for episode in loaded) < _LEAST_LOADED_S:
        return False
    start_s, end_s = _extent([episode.whole for episode in loaded])
    held = sum(
        one.whole.total_tokens
        for one in loaded
        if one.steady.in_flight >= _HELD * max(one.steady.peak_in_flight, _FEWEST_HELD)
    )
    flushed = flushes >= max(2, len(loaded) / 2)
    tested = flushed or held > sum(one.whole.total_tokens for one in loaded) / 2
    return end_s - start_s >= _HOUR_S and not tested


def _whole_log(server: Server, episodes: tuple[Episode, ...]) -> Episode:
    """Its busiest stretch has the most requests in flight: an hour, or a twelfth of a short log."""
    lines, loads = server.lines, [episode.whole for episode in episodes]
    start_s, end_s = min(load.start_s for load in loads), max(load.end_s for load in loads)
    edges = np.linspace(start_s, end_s, int(min((end_s - start_s) / 30, 50_000)) + 1)
    bins = max(1, round(min(_HOUR_S, (end_s - start_s) / 12) / (edges[1] - edges[0])))
    first = int(np.convolve(in_flight(lines, edges), np.ones(bins), "valid").argmax())
    busiest = load_between(lines, server, float(edges[first]), float(edges[first + bins]))
    whole = loads[0] if len(loads) == 1 else load_between(lines, server, start_s, end_s)
    return Episode(1, "warm", whole, busiest, 0, 0, production=True)


def _extent(loads: list[Load]) -> tuple[float, float]:
    return loads[0].start_s, loads[-1].end_s


def _episodes(server: Server, from_start: bool) -> tuple[Episode, ...]:
    lines = server.lines
    outlines = lines.group_by("episode").agg(
        col("start_s").min(),
        col("end_s").max(),
        tokens=(col("new_tokens") + col("output_tokens")).sum(),
        ranks=col("rank").n_unique(),
        decodes=col("decode").sum(),
        prefills=(~col("decode")).sum(),
        most=col("in_flight").max(),
        longest=col("new_tokens").max(),
    )
    of_largest = (col("tokens") / col("tokens").max()).fill_nan(0)
    episodes: list[Episode] = []
    is_first_load = from_start
    for outline in outlines.collect().with_columns(share=of_largest).sort("episode").to_dicts():
        part, start_s, end_s = (
            lines.filter(episode=outline["episode"]),
            outline["start_s"],
            outline["end_s"],
        )
        if outline["decodes"] + outline["prefills"] <= _FEW_LINES:
            part = part.collect().lazy()
        whole = load_between(part, server, start_s, end_s)
        kind: Literal["warmup", "cold", "warm"] = "warm"
        if _is_probe(outline, part, server):
            kind = "warmup"
        elif is_first_load:
            kind, is_first_load = "cold" if whole.duration_s < _LONGEST_COLD_S else "warm", False
        begins, ends = _steady_part(part, start_s, end_s)
        trimmed = (begins, ends) != (start_s, end_s)
        steady = load_between(part, server, begins, ends) if trimmed else whole
        number = 0 if kind == "warmup" else 1 + sum(one.number > 0 for one in episodes)
        episodes.append(Episode(number, kind, whole, steady, begins - start_s, end_s - ends))
    return tuple(episodes)


def _is_probe(outline: dict[str, Any], lines: pl.LazyFrame, server: Server) -> bool:
    """The server's own warm-up, health checks, or the single request that opens a benchmark."""
    if outline["most"] > 2:
        return False
    few = outline["prefills"] <= _PROBE_PREFILLS * outline["ranks"]
    trivial = outline["decodes"] <= outline["ranks"] and outline["longest"] <= _PROBE_TOKENS
    return bool(
        (few and outline["share"] < 0.01) or (trivial and (few or _are_checks(lines, server)))
    )


def _are_checks(lines: pl.LazyFrame, server: Server) -> bool:
    """Health checks come seconds apart. Small passes in a row, or chunks of a prompt, are work."""
    chunk = server.startup.chunked_prefill_size or 0
    cut = (col("pending_tokens") > 0) | (col("new_tokens") == (chunk if chunk > 0 else -1))
    gap_s = col("end_s").diff().over("rank").median()
    chunks, in_a_row = lines.select(cut.any(), gap_s < _CHECKS_APART_S).collect().row(0)
    return not (chunks or in_a_row)


def _steady_part(lines: pl.LazyFrame, start_s: float, end_s: float) -> tuple[float, float]:
    """From when the load has arrived, until requests stop arriving and it falls away."""
    if end_s - start_s < 10:
        return start_s, end_s
    edges = np.linspace(start_s, end_s, int(min(end_s - start_s, 5000)) + 1)
    requests = in_flight(lines, edges)
    level = np.quantile(requests, 0.75)
    ramped_s = edges[np.argmax(requests >= _RAMPED_UP * level)]
    falls_s = edges[1:][requests >= _DRAINING * level][-1]
    rose = col("in_flight").diff().over("rank") > 0
    tail = lines.filter(col("end_s") > falls_s - _LONGEST_RAMP_S)
    arrivals = tail.filter(rose | (col("new_tokens") > _PROBE_TOKENS)).select(col("end_s").max())
    begins = ramped_s if ramped_s - start_s <= _LONGEST_RAMP_S else start_s
    return float(begins), float(max(falls_s, arrivals.collect().item() or 0))
