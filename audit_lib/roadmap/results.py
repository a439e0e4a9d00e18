"""What a diagnosis is made of. All text is plain, and unknown values are None."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from audit_lib.measure.captures import Capture
from audit_lib.model.flags import FlagValue
from audit_lib.model.ranges import Range as Range
from audit_lib.model.settings import Role
from audit_lib.words import Words

ADVICE = Words(__file__, "advice.toml")

Constraint = Literal[
    "host",
    "prefill",
    "kv_memory",
    "kernel",
    "communication",
    "expert_imbalance",
    "admission",
    "underload",
    "capacity",
    "unknown",
]
Cause = Literal[
    "no_demand",
    "underfilled",
    "host",
    "expert_imbalance",
    "communication",
    "repeated_prefill",
    "kernels",
    "unexplained",
    "floor",
]
Phase = Literal["prefill", "decode", "all"]
Basis = Literal["measured", "modelled", "not estimated"]
Level = Literal["low", "medium", "high"]
ScaleOut = Literal["buy", "defer", "unknown"]

CONSTRAINTS: Mapping[Constraint, str] = ADVICE["constraints"]
CAUSES: Mapping[Cause, str] = ADVICE["causes"]
"""Labels, in the order of a waterfall from today's cost down to the floor."""


@dataclass(frozen=True)
class Part:
    """A share of the cost, and how it was found. `phase` is "all" when it is of neither."""

    phase: Phase
    cause: Cause
    share: float
    basis: Basis
    note: str


@dataclass(frozen=True)
class Ledger:
    """Where the cost of a million `tokens` goes.

    With `overall`, the parts' shares add up to 1. Without it (a trace, and nothing to weigh its
    phases by) they add up to 1 within each phase, and there is no cost. `cost_per_million` is in
    `unit`: the currency, or "GPU-seconds" without a price. No parts means no evidence of time.
    """

    parts: tuple[Part, ...] = ()
    overall: bool = False
    cost_per_million: float | None = None
    unit: str = "GPU-seconds"
    tokens: Literal["output", "input"] = "output"
    window: str = ""

    def label(self, cause: Cause) -> str:
        """Kernel time includes the floor where that is not known."""
        return "Kernels" if cause == "kernels" and not self.share("floor") else CAUSES[cause]

    def frame(self) -> pl.DataFrame | None:
        cost = self.cost_per_million
        rows = [
            vars(part)
            | {"label": self.label(part.cause), "per_million": cost and cost * part.share}
            for part in self.parts
        ]
        return pl.DataFrame(rows, schema_overrides={"per_million": pl.Float64}) if rows else None

    def share(self, cause: Cause | None = None, phase: Phase | None = None) -> float:
        return sum(
            part.share
            for part in self.parts
            if cause in (None, part.cause) and phase in (None, part.phase)
        )


@dataclass(frozen=True)
class Verdict:
    """`headline` and `buying` are for the person who signs, `reasons` for their engineers.

    `doubts` say what lowers the confidence, and `settle` is the capture that would raise it.
    """

    constraint: Constraint
    confidence: Level
    scale_out: ScaleOut
    headline: str
    buying: str
    reasons: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    next_constraint: Constraint | None = None
    next_reason: str = ""
    settle: Capture | None = None


@dataclass(frozen=True)
class Money:
    """A saving in the ledger's unit per million tokens, and in currency per month.

    It is cash only when whole replicas can go at the stated demand; otherwise it is headroom.
    """

    per_million: Range | None
    per_month: Range | None
    kind: Literal["cash", "headroom"]
    note: str


@dataclass(frozen=True, kw_only=True)
class Item:
    """One change. `step` and `exhibit` name the chart that shows its `evidence`.

    `saving` is the share of today's cost per token that it removes once the items above it are
    made, so the savings of a roadmap add up. `saving_alone` is the prediction for making only
    this change. Both are None when `basis` is "not estimated". The flags are those of the
    server with this `role`, and are complete without the other items; `action` says what to do
    in words, including what no flag does. A `lossy` change can alter the model's answers, and
    one that is not `automatic` needs a person for more than its flags.

    `assumes` states what the saving rests on beyond the model, and `gpus` is the deployment's size
    afterwards if the change alters it. An item that is an alternative `instead_of` an earlier one
    adds no saving. One that has been tried is `measured_as` that change of the params.
    `in_turn` is the change as it is made after those above it, where that takes other flags.
    """

    id: str
    title: str
    constraint: Constraint
    action: str
    evidence: str
    step: str
    exhibit: str
    latency: str
    risk: str
    verify: str
    effort: Level = "low"
    lossy: bool = False
    automatic: bool = True
    role: Role = "unified"
    set_flags: Mapping[str, FlagValue] = field(default_factory=dict)
    remove_flags: tuple[str, ...] = ()
    set_env: Mapping[str, str] = field(default_factory=dict)
    rollback: str = ""
    basis: Basis = "not estimated"
    formula: str = ""
    inputs: Mapping[str, float] = field(default_factory=dict)
    assumes: str = ""
    gpus: int | None = None
    instead_of: str | None = None
    measured_as: str | None = None
    saving: Range | None = None
    saving_alone: Range | None = None
    money: Money | None = None
    in_turn: "Item | None" = None


@dataclass(frozen=True)
class WontHelp:
    """A change that someone is likely to propose, and why it is not on the roadmap."""

    change: str
    why: str


@dataclass(frozen=True)
class Launch:
    """A server's command with the roadmap's flags: shell-quoted, with secrets as variables."""

    role: Role
    command: str
    note: str
