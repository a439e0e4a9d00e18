"""What the servers did, from their logs, /metrics scrapes and GPU telemetry."""

from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from audit_lib.evidence.packed import Packed
from audit_lib.evidence.server_log import Notice, Startup
from audit_lib.evidence.server_log.records import BATCHES
from audit_lib.measure.serving.load import Load
from audit_lib.model.settings import Role, ServerSettings


@dataclass(frozen=True)
class Episode:
    """Load between two idle spells or cache flushes.

    A `warmup`, numbered 0, is a probe by the server or a benchmark. `cold` is the first load after
    start-up, which pays for compilation and empty caches.
    `whole` is what a benchmark of that run reports;
    `steady` leaves out its ramp and drain, and is what the server does under that load.
    A `production` log is one episode, idle hours and all, whose `steady` is its busiest stretch.
    """

    number: int
    kind: Literal["warmup", "cold", "warm"]
    whole: Load
    steady: Load
    ramp_s: float
    drain_s: float
    production: bool = False


@dataclass(frozen=True, eq=False)
class Server:
    """One server's life, with its nodes' logs joined. PD pools and replicas are one each.

    `main` is the episode to diagnose. In `Serving.concurrent` that is the operating point's; else
    the one that did the most work. `overall` runs from the first warm episode to the last, idle
    spells included. `max_running_requests` is per DP rank. `logged_s` is the log's first and last
    moment, and `retracted` has a row for each retraction.
    `timeline` has a row per time bin: time_s, seconds, episode, output_tokens_per_s,
    input_tokens_per_s, batch, queue, kv_share, cache_hit_share, and the seconds in each phase.
    """

    name: str
    files: tuple[str, ...]
    role: Role
    settings: ServerSettings | None
    startup: Startup
    ranks: int
    ranks_logged: int
    max_running_requests: int | None
    logged_s: tuple[float, float]
    resolution_s: float
    retracted: pl.DataFrame
    balancedness: float | None
    notices: tuple[Notice, ...]
    accounted: Packed
    episodes: tuple[Episode, ...] = ()
    main: Episode | None = None
    overall: Load | None = None
    timeline: pl.DataFrame = field(default_factory=pl.DataFrame)
    alone: bool = False  # no other server was up during `main`

    @property
    def lines(self) -> pl.LazyFrame:
        """The timed batch lines with the time that each stands for; see `spans.account`.

        Use it only if some were `accounted`.
        """
        lines = self.accounted.lazy()
        absent = BATCHES.keys() - lines.collect_schema().keys()
        lines = lines.with_columns(
            pl.lit(None, BATCHES[name]).alias(name) for name in sorted(absent)
        )
        if not self.episodes or self.production:
            return lines.with_columns(episode=1) if self.production else lines
        numbers = dict(enumerate((episode.number for episode in self.episodes), 1))
        return lines.with_columns(pl.col("episode").replace_strict(numbers, default=0))

    @property
    def title(self) -> str:
        """Its name in a sentence: 'the decode server', 'server 2'."""
        name = self.name.rstrip(" 0123456789") if self.alone else self.name
        return name if name[-1].isdigit() else f"the {name}"

    @property
    def production(self) -> bool:
        return any(episode.production for episode in self.episodes)

    @property
    def gpus(self) -> int | None:
        return self.settings.gpus if self.settings else None

    @property
    def retractions(self) -> int:
        return len(self.retracted)

    @property
    def loaded(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.kind != "warmup"]

    @property
    def largest_graph_batch(self) -> int | None:
        return max(self.startup.graph_batches, default=None)


@dataclass(frozen=True)
class DeviceUse:
    """One GPU over the loaded window. Utilisation is a share of time with any kernel running."""

    device: str
    name: str | None
    samples: int
    utilisation: float | None
    whole_file_utilisation: float | None
    memory_activity: float | None
    sm_activity: float | None
    tensor_activity: float | None
    peak_memory_mib: float | None
    memory_total_mib: float | None
    power_w: float | None
    throttled_share: float | None


@dataclass(frozen=True, eq=False)
class GpuUse:
    """`window` says how the loaded window was chosen. `power_w` is the sum over devices.

    `samples` is the readers' table for all files, with a `loaded` column; see `evidence.telemetry`.
    """

    devices: tuple[DeviceUse, ...]
    window: str
    seconds: float | None
    utilisation: float | None
    power_w: float | None
    samples: pl.DataFrame


@dataclass(frozen=True, eq=False)
class Serving:
    """`concurrent` are the servers that were up during the load that is judged, the one that
    decodes most first. They lead `servers`. `scrape` is the window of counters over that load.
    `notes` are cautions for the reader.
    """

    servers: tuple[Server, ...] = ()
    concurrent: tuple[Server, ...] = ()
    scrapes: tuple[Load, ...] = ()
    scrape: Load | None = None
    gpus: GpuUse | None = None
    notes: tuple[str, ...] = ()

    @property
    def main(self) -> Server | None:
        return self.concurrent[0] if self.concurrent else None
