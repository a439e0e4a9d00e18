"""What bounds one scheduler's batch: its cap, its KV pool and its CUDA graphs."""

from dataclasses import dataclass

from audit_lib.evidence.server_info import ServerInfo
from audit_lib.measure.serving import Load, Server
from audit_lib.measure.setup import Setup
from audit_lib.model.recipes.graph_sizes import alignment
from audit_lib.model.settings import ServerSettings


@dataclass(frozen=True)
class Limits:
    """Of each of a deployment's `schedulers`. No `graphs` are known, or none exist."""

    schedulers: int = 1
    cap: int | None = None
    pool_tokens: int | None = None
    graphs: tuple[int, ...] = ()
    graphs_off: bool = False

    def on_graph(self, batch: float) -> bool:
        return not self.graphs_off and (not self.graphs or batch <= max(self.graphs))


def limits_of(
    settings: ServerSettings,
    setup: Setup,
    schedulers: int,
    server: Server | None,
    reply: ServerInfo | None,
    scrape: Load | None,
) -> Limits:
    """What the server reported wins over what its settings ask for."""
    known = setup.server(settings.role)
    cap = (server and server.max_running_requests) or (reply and reply.max_running_requests)
    cap = cap or (scrape and scrape.cap) or settings.cap_per_rank
    pools = (
        reply.kv_pool_tokens if reply else None,
        server.startup.kv_pool_tokens if server else None,
        known.logged.kv_tokens if known else None,
        round(scrape.kv_pool_tokens or 0) if scrape else None,
    )
    captured = (server and server.startup.graph_batches) or (reply and reply.graph_batches)
    has_graphs = settings.device != "cpu" and settings.role != "prefill"
    off = has_graphs and settings.graphs_disabled
    graphs = captured or _expected_graphs(settings, cap) or _seen_graphs(server)
    return Limits(
        schedulers=schedulers,
        cap=cap,
        pool_tokens=next(filter(None, pools), None),
        graphs=graphs if has_graphs and not off else (),
        graphs_off=off,
    )


def _seen_graphs(server: Server | None) -> tuple[int, ...]:
    """Without the start-up lines: the largest batch in a graph, where larger ones left it."""
    if not (server and server.accounted):
        return ()
    peaks = server.lines.filter("decode").group_by("on_graph").max().select("on_graph", "running")
    largest = dict(peaks.collect().rows())
    inside = int(largest.get(True, 0))
    return (inside,) if inside and largest.get(False, 0) > inside else ()


def _expected_graphs(settings: ServerSettings, cap: int | None) -> tuple[int, ...]:
    """What SGLang captures of the sizes asked for: those aligned and within the cap."""
    asked = settings.graph_sizes or tuple(filter(None, [settings.largest_graph]))
    sizes = {min(size, cap or size) for size in asked}
    return tuple(sorted(size for size in sizes if size % alignment(settings) == 0))
