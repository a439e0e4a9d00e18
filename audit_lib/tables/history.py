"""The `history` table."""

import polars as pl
from polars import col

from audit_lib.measure.cost import cost_per_million
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.serving.counters import over
from audit_lib.roadmap.study import Study
from audit_lib.tables import definition


def rows(study: Study, variant: str) -> pl.DataFrame | None:
    return history_frame(study.measured(variant))


def history_frame(measured: Measurements) -> pl.DataFrame | None:
    if (history := measured.history) is None:
        return None
    setup = measured.setup
    at_one_token_per_s = pl.lit(cost_per_million(setup.gpus, setup.price, 1), pl.Float64)
    found = history.periods.with_columns(
        duration_s="seconds",
        gpus=col("copies") * pl.lit(setup.gpus, pl.Float64),
        cost_per_million=over(at_one_token_per_s * col("copies"), "output_tokens_per_s"),
        queued="queue",
        at_cap_share="at_cap",
        kv_limited_share="pool_full",
        other_wait_share="queued",
        prefill_wait_share="prefill_queued",
        retractions="retracted_requests",
        priced=col("period") >= (history.shift.start_s if history.shift else 0),
    )
    return found.select(name for name in definition("history")["columns"] if name != "variant")
