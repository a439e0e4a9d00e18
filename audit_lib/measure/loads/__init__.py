"""Benchmarks, logs and scrapes, joined once. Every page, the verdict and audit.json read this."""

from dataclasses import replace

from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.server_info import ServerInfo
from audit_lib.evidence.telemetry import GpuTelemetry
from audit_lib.measure.history import History
from audit_lib.measure.loads.activity import client_token_ms, in_flight
from audit_lib.measure.loads.joined import Loads, Worker
from audit_lib.measure.loads.limits import Limits
from audit_lib.measure.loads.matching import match_episodes, match_scrapes
from audit_lib.measure.points import choose_point, measure_points
from audit_lib.measure.serving import Serving
from audit_lib.measure.serving.load import UNSPLIT
from audit_lib.measure.serving.scrapes import WORDS
from audit_lib.measure.setup import Setup
from audit_lib.params import Variant

__all__ = ["UNSPLIT", "Limits", "Loads", "Worker", "client_token_ms", "in_flight", "measure_loads"]


def measure_loads(
    variant: Variant, evidence: Evidence, setup: Setup, logged: Serving, history: History | None
) -> Loads:
    logged = _with_counters(logged, history, variant.scrape_interval_s)
    points = measure_points(variant, evidence, setup, logged, history)
    operating, why = choose_point(points, variant.targets)
    # Where two points fit an episode equally well, the operating point gets it.
    by_precedence = sorted(points, key=lambda point: point is not operating)
    return Loads(
        points=points,
        operating=operating,
        why=why,
        episodes=match_episodes(by_precedence, logged.servers),
        scrapes=match_scrapes(points, logged.scrapes),
        logged=logged,
        history=history,
        setup=setup,
        targets=variant.targets,
        replies=evidence.of(ServerInfo),
        telemetry=evidence.of(GpuTelemetry),
    )


def _with_counters(logged: Serving, history: History | None, interval_s: float | None) -> Serving:
    """A history stands for the scrapes that it was made from. Others may get their times here."""
    if history:
        others = (one for one in logged.scrapes if not set(one.files) & set(history.files))
        of_scrapes = {WORDS(f"scrapes.{key}") for key in WORDS["scrapes"]}
        notes = (one for one in logged.notes if one not in of_scrapes)
        return replace(logged, scrapes=tuple(others), notes=(*notes, *history.notes))
    timed = (
        replace(one, duration_s=one.duration_s or (interval_s or 0) * (one.scrapes - 1))
        for one in logged.scrapes
    )
    return replace(logged, scrapes=tuple(timed))
