"""What a change saves, with the range that changes of its kind have kept to."""

import math

from audit_lib.model import changes, coverage
from audit_lib.model.calibration import Calibration
from audit_lib.model.deployment import Deployment, Workload
from audit_lib.model.predict import predict
from audit_lib.model.ranges import Range

# A change is less sure when the deployment before it was not measured either.
_UNMEASURED = 1.5


def saving(
    before: Deployment,
    after: Deployment,
    workload: Workload,
    calibration: Calibration | None = None,
    workload_after: Workload | None = None,
) -> Range | None:
    """1 - cost after / cost before. Cost is in GPU-seconds, unless both have a price."""
    old = predict(before, workload, calibration)
    new = predict(after, workload_after or workload, calibration)
    if old is None or new is None:
        return None
    ratio = new.gpu_seconds_per_million / old.gpu_seconds_per_million
    if old.cost_per_million and new.cost_per_million:
        ratio = new.cost_per_million / old.cost_per_million
    moved = new.replica_tokens_per_s / old.replica_tokens_per_s
    error = changes.error(before, after, moved)
    if not old.calibration.anchors:
        error *= _UNMEASURED
    elif set(new.outside) - set(old.outside):
        error *= coverage.WIDER
    factor = math.exp(error)
    worst, best = ratio * factor, ratio / factor
    if not old.terms_known and old.calibration.one_batch and new.batch > old.batch:
        # Nothing shows how a step grows with its batch. It may grow in step, or not at all.
        decode = sum(share for (phase, _), share in old.shares.items() if phase == "decode")
        unmoved = round(ratio * moved, 9)  # Rounding errors must not turn no saving into a loss.
        worst = max(worst, unmoved)
        best = min(best, unmoved * (1 - decode * (1 - old.batch / new.batch)))
        if new.step_ms >= old.step_ms and new.workload.cache_hit == workload.cache_hit:
            best = max(best, min(ratio, unmoved * old.batch / new.batch))
    return Range(1 - worst, 1 - ratio, 1 - best)
