"""A load as one source saw it: the record behind a row of the `loads` table."""

from dataclasses import dataclass, field
from typing import Literal

from audit_lib.evidence.benchmark import Latency
from audit_lib.evidence.benchmark.values import ratio
from audit_lib.model.settings import Role

UNSPLIT = 0.5
"""With more of its time than this in no phase, a run cannot price a change."""


@dataclass(frozen=True)
class Step:
    """The median decode step near one batch size, with prefill's pauses left out.

    `seconds` and `share` are the part of the load spent in such steps. `measured` is false unless
    a logged window was free of prefill, so that no fitted time had to be subtracted.
    """

    batch: float
    step_ms: float
    share: float
    graph: bool | None  # None where a log does not say, or the device has no graphs
    accept_length: float | None = None
    seconds: float = 0
    lines: int = 0
    measured: bool = False

    @property
    def on_graph(self) -> bool:
        return self.graph is not False


@dataclass(frozen=True, kw_only=True)
class Load:
    """A stretch of a log, a window of /metrics, or what follows from a benchmark.

    A figure that the `loads` table shows has its column's name. A source leaves at their defaults
    the figures that it cannot see. A log's means and shares are weighted by wall time.
    """

    source: Literal["log", "benchmark", "metrics", "none"] = "none"
    start_s: float = 0  # this and the next are 0 without a clock
    duration_s: float = 0

    # Of the whole server, scaled up where a log holds only some DP ranks.
    requests: float | None = None
    prompt_tokens: float | None = None  # cached tokens included
    output_tokens: float | None = None
    in_flight: float = 0  # running and queued
    peak_in_flight: float = 0
    cache_hit_share: float | None = None
    accept_length: float | None = None
    retractions: float = 0  # events on the logged ranks; where only /metrics tells, requests
    retracted_tokens: int | None = None

    # Of one of its `schedulers`. `Limits` has the cap and the pool from every source together.
    schedulers: int = 1
    cap: int | None = None  # of a history: the batch at which requests are seen to queue
    kv_pool_tokens: float | None = None
    offered: float | None = None  # the most that ran and waited at once
    batch: float | None = None  # mean while decoding
    peak_batch: float | None = None
    queue: float | None = None
    bootstrap_queue: float | None = None
    inflight_queue: float | None = None
    prealloc_queue: float | None = None
    transfer_queue: float | None = None
    kv_share: float | None = None
    peak_kv_share: float | None = None  # the mean, where no log shows a peak
    peak_other_pool_share: float | None = None  # sliding-window or Mamba pool
    prealloc_share: float | None = None  # decode pool: held for requests that have not arrived
    request_tokens: float | None = None  # KV per running request; None where waiters hold KV
    token_ms: float | None = None  # in decode, with prefill's pauses left out
    steps: tuple[Step, ...] = ()  # by graph state, then batch
    curve: tuple[Step, ...] = ()  # the steps inside graphs at every load that was measured
    prefill_passes: int = 0
    requests_per_prefill: float | None = None
    tokens_per_prefill: float | None = None

    # Shares of wall time.
    prefill_share: float = 0
    decode_share: float = 0
    idle_share: float = 0
    on_graph_share: float = 0  # only where a log says so
    off_graph_share: float = 0
    prefill_stall_share: float = 0  # prefill runs while other requests are ready to decode
    queued_share: float = 0  # requests wait
    at_cap_share: float = 0  # requests wait, and the batch is at its cap
    kv_limited_share: float = 0  # requests wait below that cap, for room in the pool
    observed: bool = False  # the server saw those two; else they follow from load and limits

    # Only from /metrics. Gauges are means over the `loaded_scrapes`, and latencies come from
    # histograms: a mean is exact, and a percentile is interpolated in its bucket.
    files: tuple[str, ...] = ()
    engine: str = ""
    role: Role = "unified"
    since_start: bool = False  # one scrape, so the figures cover the server's whole life
    scrapes: int = 2
    loaded_scrapes: int = 0
    running: float | None = None  # over all DP ranks
    held_by_rank: tuple[float, ...] = ()  # running and queued, for each DP rank
    cached_tokens: float | None = None
    evicted_tokens: float | None = None
    retracted_requests: float | None = None
    structured_share: float | None = None
    off_graph_pass_share: float | None = None  # of decode passes, not of time
    ttft: Latency = field(default_factory=Latency)
    itl: Latency = field(default_factory=Latency)
    e2e: Latency = field(default_factory=Latency)
    queue_time: Latency = field(default_factory=Latency)

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    def overlap_s(self, start_s: float, end_s: float) -> float:
        return max(0, min(self.end_s, end_s) - max(self.start_s, start_s))

    @property
    def total_tokens(self) -> float:
        return (self.prompt_tokens or 0) + (self.output_tokens or 0)

    @property
    def input_tokens_per_s(self) -> float | None:
        return ratio(self.prompt_tokens, self.duration_s) or None

    @property
    def output_tokens_per_s(self) -> float | None:
        return ratio(self.output_tokens, self.duration_s) or None

    @property
    def requests_per_s(self) -> float | None:
        return ratio(self.requests, self.duration_s) or None

    @property
    def mean_input_tokens(self) -> float | None:
        return ratio(self.prompt_tokens, self.requests) or None

    @property
    def mean_output_tokens(self) -> float | None:
        return ratio(self.output_tokens, self.requests) or None

    @property
    def step_ms(self) -> float | None:
        return self.token_ms and self.token_ms * (self.accept_length or 1)

    @property
    def timed(self) -> bool:
        return bool(self.prefill_share or self.decode_share or self.idle_share)

    @property
    def unexplained_share(self) -> float:
        """Time with work in hand that cannot be assigned to a phase."""
        return max(0.0, 1 - self.prefill_share - self.decode_share - self.idle_share)

    @property
    def maybe_decode(self) -> float:
        """Decode's share, or the most that it can be where the time could not be split."""
        return self.decode_share + self.unexplained_share * (self.unexplained_share > UNSPLIT)

    @property
    def time_shares(self) -> dict[str, float]:
        """A log's wall time in parts that add up to 1, under the names that audit.json has."""
        unstated = self.decode_share - self.on_graph_share - self.off_graph_share
        return {
            "prefill": self.prefill_share,
            "decode_on_graph": self.on_graph_share,
            "decode_off_graph": self.off_graph_share,
            "decode_other": max(0.0, round(unstated, 14)),
            "no_demand": self.idle_share,
            "unexplained": round(self.unexplained_share, 14),
        }

    def usual_step(self, on_graph: bool) -> Step | None:
        """Of this run's steps inside graphs, or outside them, the one that took most time."""
        steps = (step for step in self.steps if step.on_graph == on_graph)
        return max(steps, key=lambda step: step.share, default=None)

    @property
    def largest_on_graph(self) -> Step | None:
        """What a step outside graphs is held against."""
        return max(self.curve, key=lambda step: (step.batch, step.share), default=None)
