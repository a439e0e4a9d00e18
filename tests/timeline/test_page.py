import base64
import gzip
import json
import re

import pytest

from audit_lib.evidence.bundle import Evidence, FileReading
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.timeline import analyse
from audit_lib.params import Params
from audit_lib.present.charts import spans
from audit_lib.present.page import Chart
from audit_lib.present.pages.timeline import page
from audit_lib.present.svg import to_svg
from audit_lib.present.timeline_explorer import lanes, perfetto
from audit_lib.present.timeline_explorer.lanes import Lanes
from audit_lib.present.timeline_explorer.widget import Explorer
from audit_lib.roadmap.study import Study
from tests.timeline.build import GEMM, MOE, US, Rank, decoding, timeline


def page_of(*ranks, **params):
    traces = [rank.trace() for rank in ranks]
    evidence = Evidence(tuple(FileReading(trace.file, records=(trace,)) for trace in traces))
    params = Params(name="test", evidence=["traces"], **params)
    return page(Study(params, lambda variant: Measurements(variant, evidence)))


def test_without_a_trace_the_page_says_how_to_take_one():
    empty = page_of()
    assert not empty.measured
    assert '"with_stack": false' in empty.missing[0].command
    assert set(empty.exhibits) == set(page_of(decoding()).exhibits)


def test_the_page_states_the_finding_and_draws():
    found = page_of(decoding(0, 2, steps=9), decoding(1, 2, steps=9, delay=100))
    # Eight times, one rank idles for 100 µs and the other waits: 1,600 of 3,500 µs.
    assert found.answer.startswith("The GPUs spend 46% of decode time waiting for a CPU.")
    assert "for rank 1, mainly because its CPU is slow" in found.exhibits["ranks"]().title
    assert found.exhibits["step_time"]().rows["share"].sum() == pytest.approx(1)
    charts = [one for make in found.exhibits.values() if isinstance(one := make(), Chart)]
    assert [to_svg(chart)[:4] for chart in charts] == ["<svg"] * 5
    assert json.loads(json.dumps(found.results))["timeline"]["phases"]["decode"]["steps"] == 9


def test_a_single_instant_kernel_still_makes_a_page():
    found = page_of(Rank().kernel(GEMM, 5, 0))
    assert all(exhibit.title for make in found.exhibits.values() if (exhibit := make()))
    assert found.results["timeline"]["confidence"] == "low"


@pytest.mark.parametrize("report", [{"mask_names": True}, {"mask": ["acme"]}])
def test_a_masked_run_has_no_perfetto_file(report):
    assert list(page_of(decoding()).files) == ["typical-step.perfetto.json"]
    assert not page_of(decoding(), report=report).files


def test_instances_of_one_kernel_are_listed_once():
    built = Rank().kernel("void fp8_gemm_impl<1>()", 0, 10).kernel("void fp8_gemm_impl<2>()", 10, 5)
    largest = lanes.Lanes(timeline(built), "rank 0").largest(0, 15 * US)
    assert largest["name", "events", "duration_ns"].rows() == [("fp8_gemm_impl", 2, 15 * US)]


def test_a_crowded_window_is_aggregated_without_losing_time():
    drawn = lanes.Lanes(timeline(decoding(steps=1000)), "rank 0")
    rows = drawn.rows(0, 1000 * 200 * US).filter(lane="MoE GEMM")
    assert rows.height <= spans.COLUMNS
    assert (rows["share"] * (rows["end_ms"] - rows["start_ms"])).sum() == pytest.approx(40)


def test_the_explorer_follows_its_pickers_and_exports_the_window():
    hostile = "<img src=x onerror=alert(1)>"
    traces = [decoding(0, 2).trace(), decoding(1, 2).work(hostile, 410, 5, stream=9).trace()]
    explorer = Explorer(analyse(traces), traces)
    explorer.step.value = 2
    explorer.rank.value = "rank 1"
    assert explorer.window == (400 * US, 600 * US)
    assert "<img" not in explorer.picture.value
    assert "<title>fused_moe_kernel: 40 µs</title>" in explorer.picture.value
    explorer.buttons["Zoom out"].click()
    assert explorer.window == (0, 600 * US)
    explorer.slider.value = (0.21, 0.23)
    explorer.buttons["Export"].click()
    data = re.search(r"base64,([^\"]+)", explorer.download.value)[1]
    events = json.loads(gzip.decompress(base64.b64decode(data)))["traceEvents"]
    slices = [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert slices == [("decode 1", 210, 20), ("fused_moe_kernel", 210, 20)]


def test_overlapping_kernels_get_tracks_of_their_own_in_perfetto():
    trace = Rank().kernel(GEMM, 0, 10).kernel(GEMM, 5, 10).kernel(GEMM, 20, 1).trace()
    text = perfetto.export(analyse([trace]), [trace], "rank 0", (0, 30 * US))
    first, second, third = (e["tid"] for e in json.loads(text)["traceEvents"] if e["name"] == GEMM)
    assert first == third != second


def test_the_explorer_jumps_to_a_gap_and_says_what_surrounds_it():
    stalled = (
        Rank(1, 2).kernel(GEMM, 0, 100).span("<b>tokenize</b>", 110, 380).kernel(MOE, 500, 500)
    )
    stalled.span("event_loop", 50, 600).span("main", 0, 1000)
    traces = [Rank(0, 2).kernel(GEMM, 0, 1000).trace(), stalled.trace()]
    explorer = Explorer(analyse(traces), traces)
    explorer.gap.value = 0
    assert (explorer.rank.value, explorer.gap.value) == ("rank 1", 0)
    assert explorer.window == (0, 800 * US)
    about = explorer.about_gap.value
    assert f"400 µs. The last work before it is {GEMM}. The first work after it is {MOE}." in about
    assert re.search("event_loop.*?100%.*?&lt;b&gt;tokenize.*?380 µs.*?95%", about)
    assert ">main<" not in about
    assert re.search("gap begins.*gap ends", explorer.picture.value)
    explorer.rank.value = "rank 0"
    assert (explorer.gap.value, explorer.about_gap.value) == (None, "")


def test_a_wait_for_a_launch_is_not_listed_as_time_in_that_call():
    timeline = analyse([Rank().kernel(GEMM, 0, 10).kernel(GEMM, 40, 10).trace()])
    assert "launch" in timeline.scan("gaps", "rank 0").collect()["cause"]
    names = Lanes(timeline, "rank 0").largest(0, 50 * US)["name"]
    assert "on the way to cudaLaunchKernel" in names
