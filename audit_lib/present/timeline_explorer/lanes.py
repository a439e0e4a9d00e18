"""One rank's work and gaps in a few lanes."""

import polars as pl

from audit_lib.measure.kernel_classes import COMMUNICATION
from audit_lib.measure.timeline import HOST_CAUSES, Timeline
from audit_lib.present import charts, style
from audit_lib.present.charts import spans
from audit_lib.words import Words

WORDS = Words(__file__)

_MOST_STEP_RULES = 40
_COLOURS = {
    "Attention": style.BLUE,
    "Dense GEMM": style.BLUE,
    "MoE GEMM": style.BLUE,
    "Other kernels": style.BLUE,
    "Communication": style.GREEN,
    "Copies": style.INK,
    "Idle: host": style.RED,
    "Idle: other": style.GREY,
}
_LANE_OF = {"attention": "Attention", "dense_gemm": "Dense GEMM", "moe_gemm": "MoE GEMM"}
_LANE_OF |= dict.fromkeys(COMMUNICATION, "Communication") | {"memcpy": "Copies", "memset": "Copies"}


class Lanes:
    """Times count from the start of the rank's first step."""

    def __init__(self, timeline: Timeline, label: str) -> None:
        self.label = label
        self.steps = timeline.steps.filter(label=label)
        lane, end = pl.Enum(list(_COLOURS)), pl.col("start_ns") + pl.col("duration_ns")
        what = pl.coalesce(pl.col("kernel_class", "kind").cast(pl.String))
        work = timeline.scan("events", label).drop_nulls("step")
        work = work.select(
            lane=what.replace_strict(_LANE_OF, default="Other kernels").cast(lane),
            name="short_name",
            start_ns=end - pl.col("own_ns"),
            end_ns=end,
            leads_up=False,
        )
        by_host = pl.when(pl.col("cause").is_in(HOST_CAUSES)).then(pl.lit("Idle: host"))
        gaps = timeline.scan("gaps", label).select(
            lane=by_host.otherwise(pl.lit("Idle: other")).cast(lane),
            name="host",
            start_ns="start_ns",
            end_ns=end,
            leads_up=pl.col("cause") == "launch",
        )
        self._spans = pl.concat([work, gaps])

    def _within(self, start_ns: int, end_ns: int) -> pl.DataFrame:
        return (
            spans.clipped(self._spans, start_ns, end_ns)
            .with_columns(duration_ns=pl.col("end_ns") - pl.col("start_ns"))
            .sort("lane", "start_ns")
            .collect()
        )

    def rows(self, start_ns: int, end_ns: int) -> pl.DataFrame:
        """What `chart` draws: lane, name, share (of that stretch, filled), start_ms and end_ms."""
        rows = spans.drawable(self._within(start_ns, end_ns), ["lane"], start_ns, end_ns)
        return rows.select(
            pl.col("lane", "name").cast(pl.String),
            "share",
            start_ms=pl.col("start_ns") / 1e6,
            end_ms=pl.col("end_ns") / 1e6,
        )

    def largest(self, start_ns: int, end_ns: int, count: int = 8) -> pl.DataFrame:
        """What fills most of the window: name, lane, events, duration_ns.

        A wait for a launch is known by the call that ends it, but is not spent in that call.
        """
        name = pl.col("name").cast(pl.String)
        said = pl.when("leads_up").then(pl.format(WORDS["leads_up"], name)).otherwise(name)
        within = self._within(start_ns, end_ns)
        groups = within.group_by(said.alias("name"), pl.col("lane").cast(pl.String))
        totals = groups.agg(events=pl.len(), duration_ns=pl.sum("duration_ns"))
        return totals.sort(-pl.col("duration_ns"), "name").head(count)

    def chart(self, start_ns: int, end_ns: int, width: int = style.WIDTH) -> charts.Figure:
        drawn = charts.lanes(
            self._within(start_ns, end_ns),
            "lane",
            name="name",
            color="lane",
            colors=_COLOURS,
            x_range=(start_ns, end_ns),
            x_title=WORDS("axis"),
            width=width,
        )
        starts = [at for at in self.steps["start_ns"] if start_ns < at < end_ns]
        for at in starts if len(starts) <= _MOST_STEP_RULES else ():
            drawn = drawn.rule(x=at / 1e6)
        return drawn
