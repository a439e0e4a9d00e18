"""Charts of the points, and of what the scheduler did."""

from dataclasses import asdict
from functools import reduce
from operator import and_, or_

import polars as pl
from polars import col

from audit_lib.measure.loads.activity import from_log
from audit_lib.measure.loads.joined import judged
from audit_lib.measure.points import Point
from audit_lib.measure.serving import Episode, Server
from audit_lib.present import charts, style
from audit_lib.present.page import Chart
from audit_lib.present.pages.load.findings import under_load
from audit_lib.present.pages.load.view import View, exhibits, words
from audit_lib.units import sentence
from audit_lib.words import say_all

_PHASES = words["phases"]
_COLOURS = (style.ORANGE, style.BLUE, style.RED, style.SKY, "#E3E6E9", style.GREY)
_PHASE_COLOURS = dict(zip(_PHASES.values(), _COLOURS, strict=True))
_STATISTICS = {"mean": style.BLUE, "p95": style.ORANGE, "p99": style.PINK}
_GRAPH_STATES = {True: "on graph", False: "off graph", None: "decode"}
_GRAPH_COLOURS = dict(zip(_GRAPH_STATES.values(), _COLOURS[1:], strict=False))
_OF_A_STEP = "batch step_ms accept_length seconds lines measured episode graph cited"
_MOST_EPISODES = 12
_STRIP_HEIGHT = 75


def swept(view: View) -> list[Point]:
    return [point for point in view.loads.sweep if point.concurrency or point.request_rate]


def sweep(view: View) -> Chart | None:
    points, targets = swept(view), view.loads.targets
    if len(points) < 2:
        return None
    by_rate, tokens = any(point.request_rate for point in points), points[0].tokens
    limits = {"TTFT (ms)": targets.p95_ttft_ms, "TPOT (ms)": targets.p95_tpot_ms}
    values = [
        (point.request_rate if by_rate else point.concurrency, *figure)
        for point in points
        for figure in (
            (f"{tokens.capitalize()} tokens/s", "mean", point.rate(tokens)),
            *(
                (name, statistic, getattr(latency, statistic))
                for name, latency in zip(limits, (point.ttft, point.tpot), strict=True)
                for statistic in ("mean", "p95" if latency.p95 else "p99")
            ),
        )
    ]
    schema = {"load": pl.Float64, "figure": pl.String, "statistic": pl.String, "value": pl.Float64}
    rows = pl.DataFrame(values, schema, orient="row").drop_nulls()
    panels = (
        charts.lines(
            part,
            "load",
            "value",
            color="statistic" if name in limits else None,
            colors=_STATISTICS,
            x_title=words.first("sweep.x", by_rate=by_rate),
            y_title=name,
            log="x",
            width=150,
            height=160,
        ).rule(y=limits.get(name))
        for (name,), part in rows.group_by("figure", maintain_order=True)
    )
    lightest, best = points[0], max(points, key=lambda point: point.rate(tokens) or 0)
    longer = None
    if best is not lightest and lightest.ttft.mean and best.ttft.mean:
        longer = float(f"{best.ttft.mean / lightest.ttft.mean:.2g}")
    return exhibits.chart(
        "sweep",
        rows,
        reduce(or_, panels),
        best=best.load,
        lightest=lightest.load,
        rate=best.rate(tokens),
        tokens=tokens,
        longer=longer,
        targets=any(limits.values()),
    )


def activity(view: View) -> Chart | None:
    server, episode = view.server, view.episode
    if server is None or episode is None or len(server.timeline) < 3:
        return None
    start_s, seconds = server.timeline["time_s"][0], float(server.timeline["seconds"].sum())
    unit, size = ("Hours", 3600) if seconds > 10_800 else ("Minutes", 60)
    unit, size = ("Seconds", 1) if seconds < 180 else (unit, size)
    rows = server.timeline.select(
        "episode",
        "output_tokens_per_s",
        "input_tokens_per_s",
        "batch",
        "queue",
        "kv_share",
        "cache_hit_share",
        elapsed_s=col("time_s") - start_s,
    )
    load, several = judged(episode).whole, len(server.loaded) > 1 or episode.production
    begins, ends = ((at - start_s) / size if several else None for at in (load.start_s, load.end_s))
    strips = []
    for title, series in words["activity.strips"].items():
        last, names = (
            title == "Share",
            {k: say_all(v, {"each": view.each}) for k, v in series.items()},
        )
        shown = [names[key] for key in series if rows[key].sum() or key in ("queue", "kv_share")]
        value = "share" if last else "value"
        long = rows.rename(names).unpivot(shown, index="elapsed_s", value_name=value)
        strip = charts.lines(
            long.with_columns(at=col("elapsed_s") / size),
            "at",
            value,
            color="variable",
            points=False,
            x_title=words("activity.x", unit=unit) if last else "",
            x_range=(0, seconds / size),
            y_title=title,
            y_range=(0, 1 if last else 1.05 * max([1, *long[value].drop_nulls()])),
            height=_STRIP_HEIGHT,
        )
        strips.append(strip.rule(x=begins).rule(x=ends))
    figures = under_load(server, episode) | {"kv": episode.steady.kv_share, "several": several}
    return exhibits.chart("activity", rows, reduce(and_, strips), **figures)


def wall_time(view: View) -> Chart | None:
    server, episode = view.server, view.episode
    if server is None or episode is None:
        return None
    others = (one for one in server.loaded if one.number != episode.number)
    own = [episode, *sorted(others, key=lambda one: -one.whole.duration_s)][:_MOST_EPISODES]
    bars = [(server, one) for one in sorted(own, key=lambda one: one.number)]
    bars += [(one, one.main) for one in view.serving.concurrent if one is not server and one.main]
    rows = pl.DataFrame(
        {
            "episode": _label(*bar, view, marked=len(own) > 1 and bar[1] is episode),
            "phase": _PHASES[phase],
            "share": float(share),
            "seconds": share * bar[1].whole.duration_s,
        }
        for bar in bars
        for phase, share in bar[1].whole.time_shares.items()
        if share >= 0.0005
    )
    shares = sorted(episode.whole.time_shares.items(), key=lambda item: -item[1])[:3]
    parts = [words("wall_time.part", share=s, phase=_PHASES[p]) for p, s in shares if s >= 0.02]
    x_title = words["wall_time.x"]
    return exhibits.chart(
        "wall_time",
        rows,
        charts.bars(
            rows, "share", "episode", color="phase", colors=_PHASE_COLOURS, x_title=x_title
        ),
        parts=parts,
        production=episode.production,
        off_graph=_PHASES["decode_off_graph"] in rows["phase"],
    )


def _label(server: Server, episode: Episode, view: View, marked: bool) -> str:
    marks = words["wall_time.cold"] * (episode.kind == "cold")
    marks += words["wall_time.priced"] * (marked and view.point in view.loads.episodes)
    requests = episode.whole.peak_in_flight
    period = words("wall_time.period", number=episode.number, requests=requests, marks=marks)
    name = server.name if len(view.serving.concurrent) > 1 else None
    return sentence(words.first("wall_time.label", server=name, period=period))


def step_time(view: View) -> Chart | None:
    """The title cites the two steps that the diagnosis does."""
    server = view.server
    if server is None or view.episode is None:
        return None
    episode = judged(view.episode)
    seen = from_log(server, episode)
    slow, fast = seen.usual_step(on_graph=False), seen.largest_on_graph
    usual = max(seen.steps, key=lambda step: step.share, default=None)
    named = {"slow": slow, "fast": fast} if slow and fast else {"usual": usual}
    cited = {(step.batch, step.step_ms) for step in named.values() if step}
    others = (one for one in server.loaded if one.kind == "warm" and one.number != episode.number)
    found = [
        asdict(step) | {"episode": one.number, "graph": _GRAPH_STATES[step.graph], "cited": ring}
        for one in (episode, *others)
        for step in one.whole.steps
        if (ring := (step.batch, step.step_ms) in cited) or step.lines >= 2
    ]
    if not found:
        return None
    rows = pl.DataFrame(found, infer_schema_length=None).select(_OF_A_STEP.split())
    widest, largest = 1.15 * max(rows["batch"]), server.largest_graph_batch
    largest = largest if largest and largest <= widest else None
    dots = charts.scatter(
        rows,
        "batch",
        "step_ms",
        color="graph",
        colors=_GRAPH_COLOURS,
        size="seconds",
        ring="cited",
        x_title=words("step_time.x", each=view.each),
        y_title=words["step_time.y"],
        x_range=(0, widest),
        y_range=(0, 1.15 * max(rows["step_ms"])),
        height=180,
    )
    figures = {name: step.batch for name, step in named.items() if step}
    figures |= {f"{name}_ms": step.step_ms for name, step in named.items() if step}
    return exhibits.chart("step_time", rows, dots.rule(x=largest), largest=largest, **figures)
