"""Whether speculative decoding pays, by batch size.

A speculative step takes longer than a plain one and yields `accept length` tokens for each request.
It pays when that length is above the break-even: the speculative step over the plain step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from audit_lib.measure.loads import Loads
from audit_lib.measure.points import Point, main_sweep
from audit_lib.measure.points.alike import close, same_workload
from audit_lib.params import Variant

_BATCH_TOLERANCE = 0.15


@dataclass(frozen=True)
class Step:
    """Decoding with `batch` requests in the whole server. No `accept_length` means plain.

    `variant` names the server: by its label, where one variant's evidence holds several.
    """

    of: Variant
    variant: str
    source: str
    batch: float
    step_ms: float
    accept_length: float | None
    point: Point | None = None


@dataclass(frozen=True)
class Speculation:
    """The `plain_step_ms` is measured at about the same batch, or unknown; it is never modelled."""

    variant: str
    source: str
    batch: float
    step_ms: float
    accept_length: float
    plain_step_ms: float | None

    @property
    def break_even(self) -> float | None:
        return self.step_ms / self.plain_step_ms if self.plain_step_ms else None

    @property
    def speed_up(self) -> float | None:
        return self.accept_length / self.break_even if self.break_even else None


def decode_steps(variant: Variant, loads: Loads) -> list[Step]:
    """From the scheduler's log, and from each load that a client measured."""
    steps, server = [], loads.serving.main
    if server and server.main:
        speculating = bool(server.settings and server.settings.speculation)
        logged = server.main.steady.steps
        usual = max(logged, key=lambda one: one.seconds, default=None)
        steps = [
            Step(variant, variant.name, "log", one.batch * server.ranks, one.step_ms, length)
            for one in logged
            if usual and one.graph == usual.graph
            if (length := _speculative(one.accept_length)) or not speculating
        ]
    for label in dict.fromkeys(point.label for point in loads.points):
        sweep = main_sweep([point for point in loads.points if point.label == label])
        steps += filter(None, (_client_step(variant, point) for point in sweep))
    return steps


def _speculative(accept_length: float | None) -> float | None:
    return accept_length if accept_length and accept_length > 1 else None


def _client_step(variant: Variant, point: Point) -> Step | None:
    """Without a TPOT, a closed loop's time per token is its concurrency over its throughput."""
    batch, length = point.concurrency, _speculative(point.accept_length)
    unmeasured = length is None and point.settings and point.settings.speculation
    if not batch or not point.output_tokens_per_s or point.tokens == "input" or unmeasured:
        return None
    per_token_ms = point.tpot.typical or 1000 * batch / point.output_tokens_per_s
    name = point.label or point.variant
    return Step(variant, name, "client", batch, per_token_ms * (length or 1), length, point)


def break_evens(steps: Sequence[Step]) -> list[Speculation]:
    """Each speculative step beside a like plain step of the variant nearest to its own."""
    found = []
    for step in steps:
        if step.accept_length:
            plain = [one for one in _nearest_plain(step.of, steps) if _alike(one, step)]
            plain_ms = _step_at([one for one in plain if one.variant == plain[0].variant], step)
            figures = step.batch, step.step_ms, step.accept_length, plain_ms
            found.append(Speculation(step.variant, step.source, *figures))
    return found


def _nearest_plain(variant: Variant, steps: Sequence[Step]) -> list[Step]:
    """From the variant's own files, its base, or a change made on it; then the same for that base.

    A change that was made in between, such as larger graphs, must not be credited to speculation.
    """
    plain = [step for step in steps if not step.accept_length]
    near = [step for step in plain if step.of.name == variant.name]
    near += [step for step in plain if step.of.name == variant.based_on]
    near += [step for step in plain if step.of.based_on == variant.name]
    base = next((step.of for step in steps if step.of.name == variant.based_on), None)
    return near or (_nearest_plain(base, steps) if base else [])


def _alike(one: Step, other: Step) -> bool:
    if one.point and other.point:
        return same_workload(one.point, other.point) and one.point.gpus == other.point.gpus
    return one.source == other.source and one.variant != other.variant


def _step_at(plain: list[Step], wanted: Step) -> float | None:
    """Interpolated between measured batches, never far beyond them."""
    if not plain:
        return None
    batches, step_ms = zip(*sorted((one.batch, one.step_ms) for one in plain), strict=True)
    nearest = min(max(wanted.batch, batches[0]), batches[-1])
    if not close(nearest, wanted.batch, _BATCH_TOLERANCE):
        return None
    return float(np.interp(wanted.batch, batches, step_ms))
