"""The public chart forms, on frames as a consultant would give them."""

from xml.etree import ElementTree

import pandas as pd
import polars as pl
import pytest

from audit_lib import AuditError, charts
from audit_lib.present import style

HOSTILE = "<script>alert(1)</script> & {x}"
ROWS = pl.DataFrame(
    {
        "name": [HOSTILE, "gemm", "gemm", None],
        "step": [0, 1, 2, 3],
        "start_ns": [0, 1000, 3000, 9000],
        "duration_ns": [500.0, 1500.0, 2500.0, float("nan")],
    }
)
FORMS = {
    "bars": lambda rows: charts.bars(rows, "duration_ns", "name"),
    "waterfall": lambda rows: charts.waterfall(rows, "duration_ns", "name", total="All"),
    "histogram": lambda rows: charts.histogram(rows, "duration_ns", color="name"),
    "lines": lambda rows: charts.lines(rows, "step", "duration_ns", color="name"),
    "scatter": lambda rows: charts.scatter(rows, "step", "duration_ns", color="name"),
    "heatmap": lambda rows: charts.heatmap(rows, "step", "name", "duration_ns"),
    "lanes": lambda rows: charts.lanes(rows, "name"),
}


def drawn(figure):
    return figure.vega_lite["layer"][0]["data"]["values"]


@pytest.mark.parametrize("form", FORMS)
def test_a_name_stays_text_and_a_missing_value_is_left_out(form):
    svg = ElementTree.fromstring(FORMS[form](ROWS).svg())
    assert any(text.startswith("<script>alert") for text in svg.itertext())
    assert not [one for one in svg.iter() if one.tag.endswith("script")]
    assert "NaN" not in "".join(svg.itertext())


@pytest.mark.parametrize("form", FORMS)
def test_a_frame_without_rows_says_so(form):
    assert repr(FORMS[form](ROWS.clear())) == "Nothing to draw."


@pytest.mark.parametrize("rows", [ROWS, ROWS.lazy(), pd.DataFrame(ROWS.to_dict(as_series=False))])
def test_bars_add_up_the_rows_of_one_label(rows):
    lengths = {bar["y"]: bar["end"] for bar in drawn(FORMS["bars"](rows))}
    assert lengths == {HOSTILE: 500, "gemm": 4000}


def test_a_waterfall_keeps_a_running_total():
    rows = pl.DataFrame({"change": ["Today", "Graphs"], "cost": [10, -4]})
    bars = drawn(charts.waterfall(rows, "cost", "change", total="After"))
    assert [(bar["start"], bar["end"]) for bar in bars] == [(0, 10), (10, 6), (0, 6)]


def test_a_long_line_keeps_its_spike():
    rows = pl.select(x=pl.int_range(50_000)).with_columns(y=(pl.col("x") == 31_337) * 9 + 1)
    points = drawn(charts.lines(rows, "x", "y"))
    assert len(points) < 5000
    assert [point["x"] for point in points if point["y"] == 10] == [31_337]


def test_a_wrong_column_is_named():
    with pytest.raises(AuditError, match=r"no column 'duration'\. Did you mean 'duration_ns'"):
        charts.bars(ROWS, "duration", "name")
    with pytest.raises(AuditError, match="'name' must hold numbers"):
        charts.histogram(ROWS, "name")


def test_a_narrow_log_axis_has_ticks():
    rows = pl.DataFrame({"duration_ns": [221_000, 226_000, 234_000]})
    assert "230 µs" in charts.histogram(rows, "duration_ns", log="x").svg()


def test_two_muted_parts_of_one_chart_get_different_greys():
    assert len(set(style.colours_of(["decode", "unexplained", "idle"], {}).values())) == 3
    assert style.colours_of(["unexplained"], {}) == {"unexplained": style.GREY}
