"""What load was measured, what the server did under it, and whether it was like production."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from audit_lib.measure.captures import Capture
from audit_lib.measure.traffic.fidelity import LENGTH_TOLERANCE, SHARE_TOLERANCE
from audit_lib.params import BASELINE
from audit_lib.present.exhibits import placed
from audit_lib.present.page import Assumption, Exhibit, Page, assumed
from audit_lib.present.pages.load import charts, findings, history, tables, traffic
from audit_lib.present.pages.load.mechanisms import mechanisms
from audit_lib.present.pages.load.view import View, words
from audit_lib.roadmap.study import Study

_EXHIBITS: dict[str, Callable[[View], Exhibit | None]] = {
    "points": tables.points,
    "sweep": charts.sweep,
    "latency": tables.latency,
    "spike": tables.spike,
    "episodes": tables.episodes,
    "activity": charts.activity,
    "wall_time": charts.wall_time,
    "step_time": charts.step_time,
    "counters": tables.counters,
    "gpus": tables.gpus,
    **history.EXHIBITS,
    "traffic": traffic.traits,
    "lengths": traffic.lengths,
    "arrivals": traffic.arrivals,
    "cache_size": traffic.cache_size,
    "mechanisms": mechanisms,
}
_IN_REPORT = 4


def page(study: Study, variant: str = BASELINE) -> Page:
    view = View(study.measured(variant))
    serving, reported = view.serving, _for_the_report(view)
    loaded = bool(view.loads.points or view.episode or view.scrape)
    return Page(
        answer=findings.answer(view),
        next_step=_next_step(view, loaded),
        measured=loaded
        or bool(view.traffic or view.measured.history or serving.gpus or serving.servers),
        exhibits={
            name: partial(placed, partial(make, view), name in reported)
            for name, make in _EXHIBITS.items()
        },
        findings=list(dict.fromkeys([*findings.findings(view), *history.findings(view)])),
        cautions=list(dict.fromkeys(findings.cautions(view))),
        missing=[Capture(**words[f"captures.{name}"]) for name in _missing(view)],
        assumptions=_assumptions(view),
        results={"load": _results(view)},
    )


def _for_the_report(view: View) -> list[str]:
    """The few exhibits that say most on this evidence."""
    episode, production = view.episode, view.traffic and view.traffic.production
    off_graph = episode and episode.whole.off_graph_share > 0.05
    useful = {
        **dict.fromkeys(history.for_the_report(view), True),
        "sweep": len(charts.swept(view)) > 1,
        "step_time": off_graph,
        "traffic": production,
        "activity": episode,
        "wall_time": episode,
        "counters": view.scrape and not episode,
        "mechanisms": view.traffic,
        "gpus": view.serving.gpus,
        "cache_size": production and production.ideal_cache_hit,
        "latency": view.point and view.point.ttft.mean,
    }
    return [name for name, wanted in useful.items() if wanted][:_IN_REPORT]


def _next_step(view: View, loaded: bool) -> str:
    unlike = view.traffic and view.traffic.verdict == "not representative"
    return words("next.no_load" if not loaded else "next.unlike" if unlike else "next.go_on")


def _missing(view: View) -> Iterator[str]:
    if not (view.episode or (view.scrape and view.scrape.loaded_scrapes > 1)):
        yield "log"
    timed_scrapes = view.scrape and view.scrape.duration_s
    if not (timed_scrapes or any(point.ttft.typical for point in view.loads.points)):
        yield "scrapes"
    if not (view.traffic and view.traffic.production):
        yield "traffic"


def _assumptions(view: View) -> list[Assumption]:
    figures: dict[str, Any] = {"load": view.point and view.point.load, "why": view.loads.why}
    if view.server and (episode := view.episode):
        figures |= vars(episode) | {"episode": episode.number, "seconds": episode.whole.duration_s}
        figures["files"] = view.server.files[:3]
    for run in view.runs[:1]:
        figures |= {"workload": run.shape.name, "workload_source": run.shape.source}
    return assumed(
        words["assumptions"],
        compared=view.traffic and view.traffic.checks,
        lengths=LENGTH_TOLERANCE,
        points=100 * SHARE_TOLERANCE,
        **figures,
    )


def _results(view: View) -> dict[str, Any]:
    load, seen = view.episode and view.episode.steady, view.traffic
    return {
        "batch": load.batch if load else view.scrape and view.scrape.batch,
        "queue": load and load.queue,
        "kv_usage": load.kv_share if load else view.scrape and view.scrape.kv_share,
        "time_shares": view.episode and view.episode.whole.time_shares,
        "cache_hit": view.loads.cache_hit,
        "ideal_cache_hit": seen and seen.ideal_cache_hit,
        "representative": seen.verdict if seen else "unknown",
        "history": history.results(view),
    }
