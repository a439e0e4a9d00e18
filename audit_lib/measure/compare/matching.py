"""One point against another: the ratio, its interval, and whether it is beyond noise."""

import math
from dataclasses import dataclass
from statistics import variance
from typing import Literal

from audit_lib.measure.points import Point
from audit_lib.measure.points.alike import same_load
from audit_lib.words import Words

WORDS = Words(__file__)

Standing = Literal["ahead", "parity", "behind", "unclear"]
Metric = Literal["tokens per unit of cost", "tokens/s per GPU", "tokens/s", "tokens/s per user"]
Noise = Literal["repeats", "blocks", "none"]

MARGIN = 0.05
"""A smaller difference is parity, however tight its interval."""
_WIDEST_PARITY = 0.20


@dataclass(frozen=True, eq=False)
class Match:
    """`ratio` is `other` over `base` in `metric`, so above 1 is better. `low` and `high` bound it
    at 95% confidence, from `noise`; they are None when neither point has repeats or blocks."""

    base: Point
    other: Point
    load: str
    metric: Metric
    ratio: float
    low: float | None
    high: float | None
    noise: Noise
    standing: Standing

    @property
    def user_speed_ratio(self) -> float | None:
        base, other = self.base.user_tokens_per_s, self.other.user_tokens_per_s
        return other / base if base and other else None

    @property
    def prices_tokens(self) -> bool:
        return self.metric != "tokens/s per user"


def match(
    base: Point,
    other: Point,
    price_ratio: float | None = None,
    same_server: bool = False,
    load: str | None = None,
) -> Match | None:
    """None when the two share no measure of speed.

    `price_ratio` is the other's GPU price over the base's. With `same_server` nothing is known to
    have changed, so any gap is the machine's own drift, which repeats can miss: it is no lead.
    """
    measure = _ratio(base, other, price_ratio)
    if measure is None:
        return None
    metric, ratio = measure
    sampled = [point for point in (base, other) if len(point.samples) > 1]
    if metric == "tokens/s per user" or not all(all(point.samples) for point in sampled):
        sampled = []
    noise: Noise = "none"
    if sampled:
        noise = "repeats" if all(point.repeats > 1 for point in sampled) else "blocks"
    spread = _spread(sampled)
    standing = _standing(ratio, spread)
    in_steady_state = _standing(ratio * _ramp_bias(base, other), spread)
    if standing != in_steady_state or (same_server and standing != "parity"):
        standing = "unclear"
    if load is None:
        load = (
            base.load
            if same_load(base, other)
            else WORDS("gap.other_load", load=other.load, base=base.load)
        )
    low, high = (ratio / spread, ratio * spread) if spread else (None, None)
    return Match(base, other, load, metric, ratio, low, high, noise, standing)


def _ratio(base: Point, other: Point, price_ratio: float | None) -> tuple[Metric, float] | None:
    before, after = base.rate(), other.rate(base.tokens)
    if not (before and after):
        before, after = base.user_tokens_per_s, other.user_tokens_per_s
        return ("tokens/s per user", after / before) if before and after else None
    if not (base.gpus and other.gpus):
        return "tokens/s", after / before
    per_gpu = (after / other.gpus) / (before / base.gpus)
    if price_ratio and price_ratio != 1:
        return "tokens per unit of cost", per_gpu / price_ratio
    return "tokens/s per GPU", per_gpu


def _ramp_bias(base: Point, other: Point) -> float:
    """What the ratio is short by when the runs sent different numbers of requests, since a run's
    last wave leaves slots empty."""
    if not (base.requests and other.requests and base.concurrency and same_load(base, other)):
        return 1
    waves = [base.requests / base.repeats, other.requests / other.repeats]
    waves = [requests / base.concurrency for requests in waves]
    if waves[0] == waves[1] or base.request_rate:
        return 1
    shares = [
        (p.output_tokens_per_s or 0) / (p.steady_output_tokens_per_s or math.inf)
        for p in (base, other)
    ]
    if shares[0] and shares[1]:
        return shares[0] / shares[1]
    return (waves[0] / math.ceil(waves[0])) / (waves[1] / math.ceil(waves[1]))


def _spread(sampled: list[Point]) -> float | None:
    """The factor either side of the ratio: Welch's 95% interval on log throughput.

    A point with no samples is taken to be one draw with the other's variance.
    """
    if not sampled:
        return None
    from scipy.special import stdtrit

    sizes = [len(point.samples) for point in sampled]
    errors = [variance(map(math.log, p.samples)) / len(p.samples) for p in sampled]
    total = sum(errors)
    if total < 1e-18:
        return 1.0
    freedom = total**2 / sum(e**2 / (n - 1) for e, n in zip(errors, sizes, strict=True))
    if len(sampled) == 1:
        total *= 1 + (sizes[0] if sampled[0].repeats > 1 else 1)
    return math.exp(min(20, stdtrit(freedom, 0.975) * math.sqrt(total)))


def _standing(ratio: float, spread: float | None) -> Standing:
    size = max(ratio, 1 / ratio)
    if size > max(1 + MARGIN, spread or 1):
        return "ahead" if ratio > 1 else "behind"
    return "parity" if size <= 1 + MARGIN and (spread or 1) <= 1 + _WIDEST_PARITY else "unclear"


def times(ratio: float) -> str:
    """2.356 -> '2.36 times'; 1.543 -> '54% ahead'; 0.771 -> '23% behind'."""
    if ratio >= 2:
        return WORDS("gap.times", ratio=ratio)
    if abs(ratio - 1) < 0.0005:
        return WORDS("gap.level")
    return WORDS("gap.ahead" if ratio > 1 else "gap.behind", share=abs(ratio - 1))
