"""What a production history shows."""

from dataclasses import dataclass

import polars as pl

from audit_lib.measure.history.amounts import HOUR_S
from audit_lib.measure.history.shift import Shift
from audit_lib.measure.history.size import Size
from audit_lib.measure.serving import Load
from audit_lib.params.cost import Demand


@dataclass(frozen=True, eq=False, kw_only=True)
class History:
    """`periods` has the whole fleet's figures for each hour, or each five minutes of a short
    history; the `history` table shows them. `workers` has a row for each DP rank of
    each server, and `events` one for each restart, gap, start and stop.

    `overall`, `busiest` and `lighter` are the audited deployment over all periods, in the busiest,
    and in groups of periods with a like load. After a `shift` they cover only the time since.
    `demand` needs most of a day. `doubts` bear on the cost, and `notes` do not.
    """

    files: tuple[str, ...]
    period_s: float
    zoned: bool
    size: Size
    periods: pl.DataFrame
    workers: pl.DataFrame
    events: pl.DataFrame
    shift: Shift | None
    overall: Load
    busiest: Load
    lighter: tuple[Load, ...]
    demand: Demand | None
    doubts: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def hourly(self) -> bool:
        return self.period_s == HOUR_S

    @property
    def period(self) -> str:
        """Follows "the busiest" in a sentence."""
        return "hour" if self.hourly else f"{self.period_s / 60:.0f}-minute period"
