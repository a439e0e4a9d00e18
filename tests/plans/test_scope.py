import json
from dataclasses import replace

import polars as pl
import pytest
from pytest import approx

from audit_lib.evidence.benchmark.record import Latency
from audit_lib.measure.scope.milestones import milestones
from audit_lib.measure.scope.questions import sort_question
from audit_lib.params.scope import Question
from audit_lib.present.page import Chart
from audit_lib.present.pages.scope import page
from audit_lib.present.svg import to_svg
from audit_lib.tables.checks import page_one_cautions
from tests.model.builders import V3, benchmark, server_log, study

H200 = {
    "hardware": {"gpu": "H200", "count": 8, "price_per_gpu_hour": 2},
    "model": {"config": "v3.json"},
}
TARGETS = {"concurrency": 32, "output_tokens_per_s": 1200, "p95_ttft_ms": 800}
FILES = {
    "slow.jsonl": benchmark((8, 500, 15), (32, 1000, 30)),
    "fast.jsonl": benchmark((8, 600, 13), (32, 1300, 24)),
    "a.log": server_log(),
}


def scope_of(found):
    return page(found).results["scope"]


def statuses(found):
    return [milestone["status"] for milestone in scope_of(found)["milestones"]]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Can we reach 1,200 tokens/s?", "engineering"),
        ("Does R1 fit on four GPUs?", "engineering"),
        ("How much prefix reuse do we get?", "engineering"),
        ("Is TTFT low enough?", "engineering"),
        ("Will expert balancing help us?", "engineering"),
        ("Is FP8 fast enough, and as accurate on our contracts?", "research"),
        ("Can it diagnose faults from sensor logs?", "research"),
        ("Help us understand why TTFT is high", "engineering"),
        ("Does the R1 distill fit on one GPU?", "engineering"),
        ("Is the throughput good enough for summarisation?", "engineering"),
        ("Are its answers good enough?", "research"),
        ("What do you think?", "unsorted"),
    ],
)
def test_questions_are_sorted(text, kind):
    assert sort_question(Question(text=text)).kind == kind


def test_only_an_open_research_question_is_a_gate(tmp_path):
    question = {"text": "Can it write our filings?", "topic": "new_task"}
    gate = scope_of(study(tmp_path, **H200, questions=[question]))["research_gate"]
    for words in ("comes first", "funded separately", "No serving figure", question["text"]):
        assert words in gate
    shown = question | {"demonstrated": "a pilot on 200 filings"}
    assert scope_of(study(tmp_path, **H200, questions=[shown]))["research_gate"] is None


def test_weights_that_do_not_fit_come_first_with_what_would(tmp_path):
    keys = H200 | {"hardware": {"gpu": "H100", "count": 4}, "targets": TARGETS}
    shown = page(study(tmp_path, **keys))
    assert shown.answer.startswith("The weights do not fit on 4 H100")
    assert "we recommend 16 H100" in shown.answer
    assert shown.exhibits["options"]().rows["margin"].min() >= 1
    assert (shown.results["scope"]["fits"], shown.results["scope"]["targets_met"]) == (False, False)


@pytest.mark.parametrize("evidence", [[], ["hf_quant_config.json"]])
def test_a_modelopt_checkpoint_is_quantised_by_the_file_beside_its_config(tmp_path, evidence):
    name = "r1.json" if evidence else "config.json"
    files = {name: json.dumps(V3 | {"quantization_config": None})}
    keys = {"hardware": {"gpu": "B200", "count": 4}, "model": {"config": name}}
    alone = page(study(tmp_path, files, **keys))
    assert "do not fit" in alone.answer
    assert "hf_quant_config.json" in alone.cautions[0]
    scheme = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    files["hf_quant_config.json"] = json.dumps({"producer": {}, "quantization": scheme})
    found = study(tmp_path, files, **keys, evidence=evidence)
    precision = found.measured().setup.pool.precision
    assert (precision.experts, precision.kv, scope_of(found)["fits"]) == ("fp4", "fp8", True)


@pytest.mark.parametrize(("tp", "why"), [(16, "takes 16 GPUs"), (6, "128 attention heads")])
def test_a_layout_that_cannot_start_is_not_said_to_fit(tmp_path, tp, why):
    shown = page(study(tmp_path, **H200 | {"model": {"config": "v3.json", "layout": {"tp": tp}}}))
    assert why in shown.answer
    assert shown.results["scope"]["fits"] is None


@pytest.mark.parametrize(
    ("gpu", "count", "layout"),
    [("H200", 24, "3 x (TP 8)"), ("H100", 24, "TP 8, PP 3"), ("H200", 64, "4 x (TP 16)")],
)
def test_the_assumed_layout_is_one_that_runs(tmp_path, gpu, count, layout):
    found = study(tmp_path, **H200 | {"hardware": {"gpu": gpu, "count": count}})
    assert str(found.measured().setup.layout) == layout


def test_without_a_count_the_answer_is_the_least_that_fits(tmp_path):
    shown = page(study(tmp_path, **H200 | {"hardware": {"gpu": "H200"}}))
    assert "we recommend 8 H200, as 1 server" in shown.answer


@pytest.mark.parametrize("layout", [{}, {"layout": {"tp": 8}}])
def test_the_hardware_limit_is_the_best_row_of_the_floor_table(tmp_path, layout):
    keys = H200 | {"model": {"config": "v3.json"} | layout}
    load = {"workload": {"input_tokens": 4000, "output_tokens": 1000}}
    shown = page(study(tmp_path, **keys, **load, targets={"output_tokens_per_s": 5000}))
    (criterion,) = shown.results["scope"]["criteria"]
    assert criterion["floor"] == approx(shown.exhibits["floor"]().rows["output_tokens_per_s"].max())


def test_a_missed_target_names_the_statistic_that_missed_it(tmp_path):
    files = {"p.csv": "concurrency,output_tokens_per_s,median_tpot_ms\n8,55,143\n"}
    shown = page(study(tmp_path, files, evidence="p.csv", targets={"p95_tpot_ms": 50}))
    assert "median TPOT is 143 ms" in shown.answer


def test_a_target_beyond_the_floor_is_missed_without_a_measurement(tmp_path):
    shown = page(study(tmp_path, **H200, targets={"concurrency": 256, "p95_tpot_ms": 15}))
    (criterion,) = shown.results["scope"]["criteria"]
    # A batch of 256 reads nearly all of 79 GiB at 4.8 TB/s.
    assert criterion["floor"] == approx(79 * 2**30 / 4.8e9, rel=0.03)
    assert "beyond the hardware floor" in shown.answer
    assert shown.results["scope"]["targets_met"] is False


def test_the_cost_floor_falls_up_to_the_largest_batch_that_fits(tmp_path):
    shown = page(study(tmp_path, **H200, workload={"input_tokens": 1000, "output_tokens": 1000}))
    rows = shown.exhibits["floor"]().rows.filter(layout="TP 8")
    assert rows["cost"].is_sorted(descending=True)
    last = rows.row(-1, named=True)
    decode_alone = 8 * 2 / 3600 * last["step_ms"] / 1e3 / last["batch"] * 1e6
    assert decode_alone < last["cost"] < 1.2 * decode_alone


def test_a_load_that_overflows_the_kv_pool_is_said(tmp_path):
    workload = {"input_tokens": 32_000, "output_tokens": 1000}
    answer = page(study(tmp_path, **H200, targets={"concurrency": 64}, workload=workload)).answer
    assert "holds only 20 requests" in answer
    assert "For 64 concurrent requests, we recommend" in answer


@pytest.mark.parametrize(
    ("evidence", "concurrency", "met"),
    [("slow.jsonl", 32, False), ("fast.jsonl", 32, True), ("fast.jsonl", 64, None)],
)
def test_targets_are_judged_only_at_their_concurrency(tmp_path, evidence, concurrency, met):
    targets = TARGETS | {"concurrency": concurrency}
    shown = page(study(tmp_path, FILES, **H200, evidence=evidence, targets=targets))
    assert shown.results["scope"]["targets_met"] is met
    sentence = (
        f"1,200 output tokens/s at {concurrency} concurrent requests with p95 TTFT under 800 ms"
    )
    assert f"{sentence} on 8 H200" in shown.answer


@pytest.mark.parametrize(("wanted", "met"), [(0.1, True), (0.3, False)])
def test_kv_headroom_comes_from_the_log(tmp_path, wanted, met):
    found = scope_of(study(tmp_path, FILES, evidence="a.log", targets={"kv_headroom": wanted}))
    assert (found["criteria"][0]["measured"], found["targets_met"]) == (approx(20), met)


@pytest.mark.parametrize("targets", [TARGETS, {}])
@pytest.mark.parametrize(
    ("before", "after", "status"), [("slow", "fast", "passed"), ("fast", "slow", "failed")]
)
def test_tuned_needs_the_targets_or_else_a_saving(tmp_path, targets, before, after, status):
    changes = [{"name": "change", "evidence": f"{after}.jsonl"}]
    found = study(
        tmp_path, FILES, **H200, evidence=f"{before}.jsonl", targets=targets, changes=changes
    )
    assert statuses(found) == ["passed", status, "not yet measured"]


def requests_taking(after_ms):
    return pl.DataFrame(
        {"phase": ["before"] * 4 + ["after"] * 4, "e2e_ms": [100.0] * 4 + [after_ms] * 4}
    )


@pytest.mark.parametrize(
    ("targets", "spike", "status"),
    [
        (TARGETS, {}, "passed"),
        (TARGETS, {"failed": 1}, "failed"),
        (TARGETS, {"ttft": Latency(p95=900)}, "failed"),
        (TARGETS, {"ttft": Latency(mean=100)}, "not yet measured"),
        ({}, {"per_request": requests_taking(110.0)}, "passed"),
        ({}, {"per_request": requests_taking(400.0)}, "failed"),
    ],
)
def test_stable_through_a_spike(tmp_path, targets, spike, status):
    measured = study(tmp_path, FILES, evidence="fast.jsonl", targets=targets).measured()
    measured.points = (*measured.points, replace(measured.points[-1], spike=True, **spike))
    assert milestones({"baseline": measured})[2].status == status


def test_a_point_that_beats_the_floor_withdraws_the_floor(tmp_path):
    files = {"b.jsonl": benchmark((32, 9000, 3.5))}
    shown = page(study(tmp_path, files, **H200, evidence="b.jsonl", targets=TARGETS))
    assert any("beyond what this hardware allows" in caution for caution in shown.cautions)
    assert shown.exhibits["predictions"]() is None
    assert shown.results["scope"]["criteria"][0]["floor"] is None


@pytest.mark.parametrize(("rate", "beyond"), [(1536, False), (20_000, True)])
def test_scope_and_page_one_agree_on_a_rate_without_lengths(tmp_path, rate, beyond):
    files = {"p.csv": f"concurrency,output_tokens_per_s\n64,{rate}\n"}
    found = study(tmp_path, files, **H200, evidence="p.csv", targets=TARGETS)
    assert any("beyond what this hardware allows" in one for one in page(found).cautions) == beyond
    assert any("could deliver" in one for one in page_one_cautions(found)) == beyond


def test_a_load_that_ran_outweighs_a_derived_misfit(tmp_path):
    keys = H200 | {"hardware": {"gpu": "H100", "count": 8}}
    files = {"p.csv": "concurrency,output_tokens_per_s\n8,300\n"}
    shown = page(study(tmp_path, files, **keys, evidence="p.csv"))
    assert shown.results["scope"]["fits"] is True
    assert any("model.weights" in caution for caution in shown.cautions)


@pytest.mark.parametrize(("layout", "beyond"), [({"layout": {"tp": 8}}, True), ({}, False)])
def test_a_target_is_not_ruled_out_by_an_assumed_layout(tmp_path, layout, beyond):
    keys = H200 | {"model": {"config": "v3.json"} | layout}
    workload = {"input_tokens": 2000, "output_tokens": 16_000}
    targets = {"concurrency": 256, "output_tokens_per_s": 5000}
    (criterion,) = scope_of(study(tmp_path, **keys, workload=workload, targets=targets))["criteria"]
    assert criterion["beyond_floor"] is beyond


def test_without_evidence_the_page_names_the_captures(tmp_path):
    shown = page(study(tmp_path, {"empty.txt": ""}, evidence="empty.txt"))
    assert (shown.measured, shown.results["scope"]["fits"]) == (False, None)
    assert [capture.command.split()[0] for capture in shown.missing] == ["cp", "nvidia-smi"]


def test_every_exhibit_draws(tmp_path):
    keys = {"evidence": ["slow.jsonl", "a.log"], "targets": TARGETS, "questions": ["Does it fit?"]}
    demand = {"hourly_output_tokens_per_s": [200, 3000, 900]}
    shown = page(study(tmp_path, FILES, **H200, **keys, demand=demand))
    json.dumps(shown.results, allow_nan=False)
    for make in shown.exhibits.values():
        exhibit = make()
        assert exhibit.rows.height
        if isinstance(exhibit, Chart):
            assert "<svg" in to_svg(exhibit)
        else:
            assert set(exhibit.columns) <= set(exhibit.rows.columns)
    today = shown.exhibits["predictions"]().rows.row(0, named=True)
    assert today["cost_expected"] == approx(8 * 2 / 3600 / 1000 * 1e6)
