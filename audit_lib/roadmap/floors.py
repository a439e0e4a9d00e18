"""The hardware floor as a share of the time that each phase really took."""

from audit_lib.model import floor, memory
from audit_lib.model.pool import Pool
from audit_lib.roadmap import traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Phase

NEAR = 0.5
"""The floor assumes peak rates throughout. Half of that is what well-tuned servers reach."""


def floor_share(facts: Facts, phase: Phase, pool: Pool | None = None) -> tuple[float, float] | None:
    """At today's batch, and at the largest that fits; for a changed `pool` if one is given.

    None also when the phase beat the floor, since the model is then not this deployment's.
    """
    pool = pool or facts.pool
    if pool is None or phase == "all":
        return None
    if phase == "prefill":
        share = _prefill(facts, pool)
        return (share, share) if share and share <= 1 else None
    batch, token_s = _decoding(facts, pool)
    if not (batch and token_s):
        return None
    context = _context(facts)
    largest = max(batch, memory.largest_batch(pool, context)) if context else batch
    today = floor.tpot_floor_s(pool, batch, context) / token_s
    fullest = floor.tpot_floor_s(pool, largest, context) * batch / largest / token_s
    return (today, min(today, fullest)) if today <= 1 else None


def _decoding(facts: Facts, pool: Pool) -> tuple[float | None, float | None]:
    """The whole pool's batch, and the seconds between one request's tokens."""
    activity, step = facts.activity, traced.main_step(facts, "decode")
    if activity.batch and activity.token_ms:
        return activity.batch * pool.layout.schedulers, activity.token_ms / 1000
    if step and step.batch_size and step.step_ns:
        return step.batch_size * pool.layout.schedulers, step.step_ns / 1e9 / pool.accept_length
    return None, None


def _context(facts: Facts) -> float:
    """Tokens that a decoding request attends to. Unknown is 0, which still gives a floor."""
    lengths = traced.request_lengths(facts)
    return lengths[0] + lengths[1] / 2 if lengths else facts.activity.request_tokens or 0


def _prefill(facts: Facts, pool: Pool) -> float | None:
    point, share = facts.point, facts.activity.prefill_share
    if point and point.input_tokens_per_s and point.mean_input_tokens and share:
        prompt = point.mean_input_tokens
        seconds = floor.prefill_floor_s(pool, prompt, prompt * min(0.999, facts.cache_hit or 0))
        return seconds * point.input_tokens_per_s / prompt / share
    step = traced.main_step(facts, "prefill")
    if step and step.tokens and step.step_ns:
        prompt, tokens = step.tokens / (step.batch_size or 1), step.tokens * pool.layout.schedulers
        return floor.prefill_step(pool, tokens, prompt).seconds * 1e9 / step.step_ns
    return None
