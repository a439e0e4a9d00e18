"""The audited deployment as the model takes it, calibrated on the evidence."""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from audit_lib.measure.loads import UNSPLIT
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import Point
from audit_lib.model.calibrate import Calibration, Observation, calibrate
from audit_lib.model.constants import FITTED
from audit_lib.model.deployment import PHASES, Deployment, Workers, Workload
from audit_lib.model.flow import Loop, loop
from audit_lib.model.predict import Prediction, predict
from audit_lib.roadmap import traced
from audit_lib.roadmap.facts import Facts, gather_facts
from audit_lib.roadmap.mix import mix_of, stated_lengths

_HIGHEST_HIT = 0.99
# Where the evidence shows decode alone, the lengths only set the context that a step reads.
_UNSTATED_ANSWER = 512.0


@dataclass(frozen=True, eq=False)
class Today:
    """`workload` is that of the operating point, or without one, the load in the params.

    With a prefill sweep and a decode sweep, it has the customer's own lengths.
    """

    deployment: Deployment
    workload: Workload
    calibration: Calibration | None

    @property
    def measured(self) -> bool:
        return self.calibration is not None

    @cached_property
    def prediction(self) -> Prediction | None:
        return predict(self.deployment, self.workload, self.calibration)

    @cached_property
    def usual(self) -> Prediction | None:
        """What published servers of this kind would do under the same load."""
        return predict(self.deployment, self.workload)

    @cached_property
    def lost_without_waves(self) -> float:
        """The share of the measured throughput that goes once requests differ in length.

        A benchmark's equal requests start and end together, so prompts seldom interrupt decode.
        """
        now, load = self.prediction, self.workload
        if not (self.measured and now and now.terms_known and load.requests):
            return 0
        varied = replace(load, length_spread=FITTED.length_spread)
        then = predict(self.deployment, varied, self.calibration)
        return max(0, 1 - then.output_tokens_per_s / now.output_tokens_per_s) if then else 0

    def step_ms(self, batch: float) -> float | None:
        """A decode step inside a graph at one scheduler's batch, whatever limits that today."""
        found = self.calibration and loop(self.deployment, self.workload, self.calibration)
        if not (self.calibration and isinstance(found, Loop)):
            return None
        step = found.main.step(batch * found.main.server.ranks, on_graph=True)
        return 1e3 * sum(step) * self.calibration.residual(found.place).decode


_KEPT: WeakKeyDictionary[Measurements, Today | None] = WeakKeyDictionary()


def today_of(measured: Measurements) -> Today | None:
    """None when neither the evidence nor the params describe a load."""
    if measured not in _KEPT:
        _KEPT[measured] = measured.kept("today", lambda: _today(measured))
    return _KEPT[measured]


def _today(measured: Measurements) -> Today | None:
    facts = gather_facts(measured)[0]
    deployment, operating = deployment_of(facts), _observation(facts)
    if operating is None:
        workload = stated_workload(measured)
        return Today(deployment, workload, None) if workload else None
    others = [
        _observation(gather_facts(measured, point)[0], with_trace=False)
        for sweep in measured.loads.sweeps
        for point in sweep
        if point.id != (facts.point and facts.point.id) and _same_server(point, facts.point)
    ]
    calibration = calibrate(deployment, [operating, *filter(None, others)])
    workload, mix = operating.workload, mix_of(measured)
    if mix and mix.input_tokens and mix.output_tokens:
        workload = replace(workload, input_tokens=mix.input_tokens, output_tokens=mix.output_tokens)
    return Today(deployment, workload, calibration)


def _same_server(one: Point, other: Point | None) -> bool:
    return other is not None and (one.label, one.gpus, one.schema) == (
        other.label,
        other.gpus,
        other.schema,
    )


def deployment_of(facts: Facts) -> Deployment:
    """The set-up's, with the limits that only the load revealed."""
    setup, limits = facts.measured.setup, facts.limits
    deployment = setup.deployment or Deployment(Workers(facts.settings), facts.release)
    logged = deployment.main.logged
    logged = replace(
        logged,
        cap=logged.cap or (limits.cap if not facts.settings.args else None),
        largest_graph=logged.largest_graph or (None if facts.settings.args else _largest(facts)),
        kv_tokens=logged.kv_tokens or limits.pool_tokens,
    )
    return replace(deployment, main=replace(deployment.main, logged=logged))


def _largest(facts: Facts) -> int | None:
    return max(facts.limits.graphs, default=None)


def stated_workload(measured: Measurements, concurrency: float | None = None) -> Workload | None:
    """The load that the params describe, by default at the target or the heaviest concurrency."""
    variant = measured.variant
    stated = variant.workload
    lengths = stated_lengths(measured)
    concurrency = concurrency or variant.targets.concurrency
    concurrency = concurrency or max((stated and stated.concurrency) or [0])
    if not (lengths and concurrency):
        return None
    shared = (stated and stated.shared_prefix_tokens) or 0
    # A load test's lengths vary by a coefficient of variation, and the longest lie two above.
    spread = 2 * stated.length_spread if stated and stated.concurrency else None
    hit = min(_HIGHEST_HIT, shared / lengths[0])
    return Workload(concurrency, *lengths, hit, length_spread=spread)


def workload_of(facts: Facts) -> Workload | None:
    """The measured load as a closed loop."""
    point, activity = facts.point, facts.activity
    tested = point if point and point.origin not in ("log", "metrics") else None
    concurrency: float | None = tested.concurrency if tested and not tested.request_rate else None
    concurrency = concurrency or (point.achieved_concurrency if point else None)
    if not concurrency and (batch := activity.batch or _traced_batch(facts)):
        concurrency = (batch + (activity.queue or 0)) * facts.limits.schedulers
    if not (concurrency := concurrency or (_by_littles_law(point) if point else None)):
        return None
    requests = tested and tested.requests and round(tested.requests / tested.repeats)
    return Workload(
        max(1, concurrency),
        *(traced.request_lengths(facts) or _lengths_from_rates(facts)),
        cache_hit=min(_HIGHEST_HIT, facts.cache_hit or 0),
        requests=requests or None,
    )


def _by_littles_law(point: Point) -> float | None:
    """The requests in flight, where no gauge or client counted them."""
    rate, tokens, ms = point.output_tokens_per_s, point.mean_output_tokens, point.e2e.mean
    return rate / tokens * ms / 1e3 if rate and tokens and ms else None


def _traced_batch(facts: Facts) -> float | None:
    step = traced.main_step(facts, "decode")
    return step.batch_size if step else None


def _lengths_from_rates(facts: Facts) -> tuple[float, float]:
    """A running request holds its prompt and, on average, half of its answer."""
    point, context = facts.point, facts.activity.request_tokens
    inputs, outputs = (point.input_tokens_per_s, point.output_tokens_per_s) if point else (0, 0)
    if inputs and not outputs:
        return context or _UNSTATED_ANSWER, 1
    ratio = inputs / outputs if inputs and outputs else 0
    answer = context / (ratio + 0.5) if context else _UNSTATED_ANSWER
    return max(1, ratio * answer), max(1, answer)


def _observation(facts: Facts, with_trace: bool = True) -> Observation | None:
    """Under traffic, rates and shares are of the time in which the server had work."""
    point, activity, workload = facts.point, facts.activity, workload_of(facts)
    if workload is None:
        return None
    terms = {
        (phase, term): share
        for phase in (PHASES if with_trace else ())
        for term, share in traced.terms(facts, phase).items()
    }
    if point is None:
        return _from_trace(facts, Observation(workload, traced=terms))
    busy = max(0.01, 1 - activity.idle_share) if facts.role == "unified" else 1
    if point.concurrency and not point.request_rate and point.origin not in ("log", "metrics"):
        busy = 1  # A closed loop's pauses are part of what was measured.
    rate = point.output_tokens_per_s
    if not rate and point.input_tokens_per_s:
        rate = point.input_tokens_per_s * workload.output_tokens / workload.input_tokens
    if not rate:
        return None
    logged = activity.source == "log"
    split = logged and activity.unexplained_share <= UNSPLIT
    steps = [(s.batch, s.step_ms, s.on_graph, s.share / busy) for s in activity.steps if logged]
    if logged and not any(on_graph for _, _, on_graph, _ in steps):
        # The server's other loads show what a step takes inside a graph.
        steps += [(s.batch, s.step_ms, True, 0) for s in activity.curve]
    return Observation(
        workload,
        output_tokens_per_s=rate / busy,
        tpot_ms=point.tpot.typical,
        itl_ms=point.itl.p50,
        ttft_ms=point.ttft.typical,
        batch=activity.batch if activity.observed else None,
        accept_length=activity.accept_length,
        prefill_share=activity.prefill_share / busy if split else None,
        decode_share=activity.decode_share / busy if split else None,
        steps=tuple(steps),
        prefill_pass_tokens=facts.steady.tokens_per_prefill if facts.steady else None,
        traced=terms,
    )


def _from_trace(facts: Facts, observation: Observation) -> Observation | None:
    """A trace gives a throughput only when request lengths weigh its two phases."""
    weights, weighed = traced.phase_weights(facts) if facts.timeline else ({}, False)
    step = traced.main_step(facts, "decode")
    if not (weighed and step and step.batch_size and step.step_ns):
        return None
    ms, decode = step.step_ns / 1e6, weights["decode"]
    return replace(
        observation,
        output_tokens_per_s=decode * step.batch_size * facts.limits.schedulers * 1000 / ms,
        batch=step.batch_size,
        prefill_share=1 - decode,
        decode_share=decode,
        steps=((step.batch_size, ms, not traced.eager(facts, "decode"), decode),),
    )
