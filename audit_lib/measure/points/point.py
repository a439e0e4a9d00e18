"""One load on one server, and what it delivered."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from audit_lib.evidence.benchmark import Run
from audit_lib.measure.history.remarks import length
from audit_lib.measure.serving import Load
from audit_lib.model.settings import ServerSettings
from audit_lib.words import Words

WORDS = Words(__file__)

Tokens = Literal["output", "input"]
Origin = Literal["benchmark", "typed", "log", "metrics"]

# A prefill workload has answers this short, and prompts this many times as long.
_PREFILL_OUTPUT_TOKENS = 32
_PREFILL_INPUT_RATIO = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class Point(Run):
    """A load on the whole deployment that can be priced: a row of `loads` with `priced` set.

    Repeats of one load are pooled, so `duration_s`, `requests` and `failed` are sums. A cold run is
    a point of its own. `gpus` are all that the rates paid for. Unknown is None.
    """

    id: str
    """Unique in the audit, and the same when the audit is run again."""
    variant: str
    origin: Origin
    tool: str = ""
    files: tuple[str, ...] = ()
    settings: ServerSettings | None = None
    """The run's own, else the variant's."""
    cold: bool = False
    notes: tuple[str, ...] = ()

    repeats: int = 1
    starts_s: tuple[float, ...] = ()
    """When each repeat began, where its source has a clock."""
    preferred: bool = False
    """Of a server's own records: the stretch that says most about it."""
    cache_hit_share: float | None = None
    load_factor: float | None = None
    """Of production traffic: its mean throughput over that of its busiest stretch."""
    counted: Load | None = None
    """The counters that it was made from. Of production traffic, those of its busiest stretch."""
    samples: tuple[float, ...] = ()
    """Throughput in each repeat, or else in each block of the one run, over the point's own."""

    @property
    def run_s(self) -> float | None:
        return self.duration_s and self.duration_s / self.repeats

    @property
    def offered(self) -> float | None:
        """Requests running or waiting. Under a request rate, `concurrency` is only a cap."""
        if self.request_rate and self.achieved_concurrency:
            return self.achieved_concurrency
        return self.concurrency or self.achieved_concurrency

    @property
    def own_gpus(self) -> int | None:
        """By the run's own reply. One PD pool alone does not show what the tokens paid for."""
        servers = [one.settings for one in self.workers or filter(None, [self.server])]
        whole = {settings.role for settings in servers} in ({"unified"}, {"prefill", "decode"})
        return sum(settings.gpus for settings in servers) if whole else None

    @property
    def scheduler_tokens_per_s(self) -> float | None:
        """The schedulers' own last decode rates, summed, from the server's reply after the run."""
        return self.server.scheduler_output_tokens_per_s if self.server else None

    @property
    def valid(self) -> bool:
        return self.invalid is None

    @property
    def tokens(self) -> Tokens:
        """The tokens to quote cost in: input for a prefill workload, else output."""
        inputs, outputs = self.input_tokens_per_s, self.output_tokens_per_s
        if not inputs:
            return "output"
        if not outputs:
            return "input"
        short = (self.mean_output_tokens or 0) <= _PREFILL_OUTPUT_TOKENS
        return "input" if short and inputs >= _PREFILL_INPUT_RATIO * outputs else "output"

    def rate(self, tokens: Tokens | None = None) -> float | None:
        """Tokens per second over the whole run; by default in the point's own `tokens`."""
        wanted = tokens or self.tokens
        return self.input_tokens_per_s if wanted == "input" else self.output_tokens_per_s

    def sustained(self, tokens: Tokens | None = None) -> float | None:
        """What the deployment is shown to carry: in a production log, at its busiest."""
        rate = self.rate(tokens)
        return rate and rate / (self.load_factor or 1)

    def at_its_busiest(self, seconds: float | None) -> Self:
        """Production traffic during the stretch that sizes the fleet."""
        return replace(
            self,
            input_tokens_per_s=self.sustained("input"),
            output_tokens_per_s=self.sustained("output"),
            duration_s=seconds,
            load_factor=None,
        )

    @property
    def total_tokens_per_s(self) -> float | None:
        if self.input_tokens_per_s is None or self.output_tokens_per_s is None:
            return None
        return self.input_tokens_per_s + self.output_tokens_per_s

    @property
    def user_tokens_per_s(self) -> float | None:
        """How fast one user's answer streams."""
        per_token_ms = self.tpot.typical or self.itl.mean
        return 1000 / per_token_ms if per_token_ms else None

    @property
    def series(self) -> tuple[str | None, str | None, int | None, bool]:
        """Equal for the points of one sweep."""
        return self.label, self.workload, self.gpus, self.schema

    @property
    def load(self) -> str:
        """The load in words: 'concurrency 32', '4 requests/s'."""
        if self.load_factor and self.duration_s and self.origin == "metrics":
            return WORDS("load.history", length=length(self.duration_s))
        if self.load_factor and self.duration_s:
            return WORDS("load.log", hours=self.duration_s / 3600)
        held = self.achieved_concurrency
        return WORDS.first(
            "load.stated",
            rate=self.request_rate or None,
            concurrency=self.concurrency or None,
            held=max(0.1, round(held, 0 if held >= 1 else 1)) if held else None,
        )
