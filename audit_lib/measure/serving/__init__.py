"""What the servers did, from their logs, /metrics scrapes and GPU telemetry."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from audit_lib.evidence.benchmark import Benchmark
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.metrics import Metrics
from audit_lib.evidence.server_info import ServerInfo
from audit_lib.evidence.server_log import ServerLog
from audit_lib.measure.serving.episodes import measure_server
from audit_lib.measure.serving.joining import join_logs
from audit_lib.measure.serving.load import Load
from audit_lib.measure.serving.results import DeviceUse, Episode, GpuUse, Server, Serving
from audit_lib.measure.serving.scrapes import WORDS, measure_scrapes
from audit_lib.measure.serving.together import leading, together

__all__ = ["DeviceUse", "Episode", "GpuUse", "Load", "Server", "Serving", "serving_from"]


def serving_from(evidence: Evidence) -> Serving:
    """The logs and scrapes by themselves, judged at the busiest server's main episode.

    `measure.loads` joins them to the operating point, and adds the GPUs' use during it.
    """
    joined = join_logs(evidence.of(ServerLog), evidence.of(ServerInfo))
    measured = (measure_server(one, bool(evidence.of(Benchmark))) for one in joined)
    servers = _named(sorted(measured, key=_work, reverse=True))
    scrapes, notes = measure_scrapes(evidence.of(Metrics))
    if any(one.launch.by_rank["timed"].sum() < len(one.launch.lines) for one in joined):
        notes.append(WORDS("untimed"))
    busiest = next(iter(leading(servers)), None)
    concurrent = together(servers, busiest, busiest.main) if busiest and busiest.main else ()
    return Serving(servers, concurrent, scrapes, notes=tuple(dict.fromkeys(notes)))


def _work(server: Server) -> float:
    return server.overall.total_tokens if server.overall else 0


def _named(servers: Sequence[Server]) -> tuple[Server, ...]:
    totals, seen = Counter(server.role for server in servers), Counter[str]()
    named = []
    for server in servers:
        seen[server.role] += 1
        name = "server" if server.role == "unified" else f"{server.role} server"
        number = f" {seen[server.role]}" if totals[server.role] > 1 else ""
        named.append(replace(server, name=name + number))
    return tuple(named)
