import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from audit_lib.errors import AuditError
from audit_lib.measure.compare import regressions
from audit_lib.present.names import server_name, workload_name
from audit_lib.present.page import Chart
from audit_lib.present.pages.cost import charts, page
from audit_lib.roadmap.results import Ledger, Part
from tests.cost.builders import jsonl, point, row, study

approx = pytest.approx
PRICE = {"price_per_gpu_hour": 2}


def typed_results(folder, text, **hardware):
    return page(study(folder, {"points.csv": text}, hardware=PRICE | hardware)).results


def test_deepseek_s_decode_nodes_cost_0_30_and_its_whole_fleet_0_52(tmp_path):
    decode = typed_results(tmp_path, "gpus,output tok/s\n8,14800\n")["cost"]
    assert decode["cost_per_million_output_tokens"] == approx(0.300, abs=5e-4)
    day = f"gpus,input tok/s,output tok/s\n{226.75 * 8},{608e9 / 86400},{168e9 / 86400}\n"
    fleet = typed_results(tmp_path, day)["cost"]
    assert fleet["cost_per_million_output_tokens"] == approx(0.518, abs=5e-4)
    assert fleet["monthly_cost"] / 730 * 24 == approx(87_072)


def test_sglang_s_large_scale_ep_costs_0_20_without_its_prefill_nodes(tmp_path):
    found = typed_results(tmp_path, "batch,output tok/s\n256,22282\n", count=8)["cost"]
    assert found["cost_per_million_output_tokens"] == approx(0.199, abs=5e-4)


def test_inferencex_s_costs_are_per_total_token(tmp_path):
    rates = {4: 60.7, 24: 274.8, 180: 1149.1, 2253: 7698.0, 16130: 14659.4}
    text = "concurrency,isl,osl,total tok/s per GPU\n"
    text += "".join(f"{load},1024,1024,{rate}\n" for load, rate in rates.items())
    points = typed_results(tmp_path, text, count=72, price_per_gpu_hour=2.21)["points"]
    costs = [one["cost_per_million_total_tokens"] for one in points]
    assert costs == approx([10.12, 2.23, 0.53, 0.08, 0.04], rel=1e-3, abs=5e-3)


def test_without_a_price_cost_is_in_gpu_seconds(tmp_path):
    found = page(study(tmp_path, {"b": jsonl(row(32, 1000))}))
    assert found.results["cost"]["cost_per_million_output_tokens"] is None
    assert found.results["cost"]["gpu_seconds_per_million_output_tokens"] == approx(8000)
    assert "8,000 GPU-seconds" in found.answer


def test_without_a_gpu_count_cost_is_unknown_and_says_why(tmp_path):
    found = page(study(tmp_path, {"p": "concurrency,output tok/s\n8,100\n"}, hardware=PRICE))
    assert found.results["cost"]["cost_per_million_output_tokens"] is None
    assert "hardware.count" in found.answer


def test_without_throughput_the_page_says_what_to_capture(tmp_path):
    found = page(study(tmp_path, {"notes": "hello"}, changes=[{"name": "later"}]))
    assert not found.measured
    assert "--max-concurrency" in found.missing[0].command
    assert found.results["cost"]["point"] is None
    assert found.results["changes"][0]["proof"]["outcome"] == "inconclusive"
    assert [name for name, exhibit in found.exhibits.items() if exhibit()] == ["proof"]


def test_a_change_is_priced_compared_and_diagnosed_afresh(tmp_path):
    files = {
        "a": jsonl(row(8, 400), row(32, 1000)),
        "b": jsonl(row(8, 600, args={"tp_size": 8}), row(32, 2000)),
    }
    found = page(
        study(
            tmp_path,
            files,
            evidence="a",
            hardware=PRICE,
            demand={"peak_output_tokens_per_s": 3500, "replicas": 5},
            changes=[{"name": "faster", "evidence": "b", "applies": "something"}],
        )
    )
    (change,) = json.loads(json.dumps(found.results, allow_nan=False))["changes"]
    assert (
        "from 1,000 to 2,000 output tokens/s, and the cost from 4.44 USD to 2.22 USD"
        in found.answer
    )
    assert (change["comparison"]["standing"], change["proof"]["measured"]) == ("ahead", approx(0.5))
    assert (found.results["cost"]["fleet"]["replicas"], change["cost"]["fleet"]["replicas"]) == (
        4,
        2,
    )
    monthly = found.results["cost"]["monthly_cost"], change["cost"]["monthly_cost"]
    assert monthly == (5 * 16 * 730, 2 * 16 * 730)
    assert {"verdict", "roadmap"} <= set(change)
    drawn = [exhibit for make in found.exhibits.values() if (exhibit := make())]
    assert sum(exhibit.in_report for exhibit in drawn) <= 4
    assert all(exhibit.spec.vega_lite for exhibit in drawn if isinstance(exhibit, Chart))


def test_one_typed_file_compares_its_settings_and_then_sglang_with_its_rival(tmp_path):
    text = """engine,concurrency,output tok/s
vLLM,1,82.5
vLLM,peak,1536
SGLang eager,1,27
SGLang graphs,1,63.6
SGLang graphs,peak,2370
"""
    found = page(study(tmp_path, {"kimi.csv": text}, hardware={"count": 8}))
    assert "SGLang graphs is 2.36 times as high at concurrency 1" in found.answer
    assert "SGLang graphs is 23% behind at concurrency 1; 54% ahead at peak" in found.findings[0]


def test_the_waterfall_runs_from_today_s_cost_to_nothing():
    shares = [("decode", "floor", 0.2), ("decode", "host", 0.5), ("prefill", "host", 0.3)]
    parts = tuple(Part(*share, "measured", "") for share in shares)
    chart = charts.ledger(Ledger(parts, overall=True, cost_per_million=10, unit="USD"))
    assert chart.rows["end"].to_list() == approx([10, 10, 5, 2])
    assert chart.rows["start"].to_list() == approx([0, 5, 2, 0])
    assert chart.title == "Where the cost goes: waiting for the CPU 80%, the hardware floor 20%"
    assert "modelled" not in chart.reading
    parts = (*parts[:2], Part("prefill", "host", 0.3, "modelled", ""))
    assert "30% of it are modelled" in charts.ledger(Ledger(parts, overall=True)).reading


def audited(folder, *rows, price=2):
    found = page(study(folder, {"b": jsonl(*rows)}, hardware={"price_per_gpu_hour": price}))
    return json.loads(json.dumps(found.results["points"]))


def test_the_gate_reports_only_loads_whose_cost_rose_beyond_noise(tmp_path):
    earlier = audited(tmp_path, row(8, 400), row(32, 1000), row(64, 1500))
    (sentence,) = regressions(earlier, audited(tmp_path, row(8, 390), row(32, 800), row(64, 1900)))
    assert "concurrency 32" in sentence
    assert "rose 25%" in sentence
    assert regressions(earlier, earlier) == []
    assert "another price" in regressions(earlier, audited(tmp_path, row(8, 400), price=3))[0]


def test_the_gate_allows_for_the_spread_of_repeats(tmp_path):
    earlier = audited(tmp_path, row(32, 1000), row(32, 700), row(32, 1300))
    assert regressions(earlier, audited(tmp_path, row(32, 900), row(32, 650), row(32, 1000))) == []


def test_the_gate_never_passes_by_comparing_nothing(tmp_path):
    with pytest.raises(AuditError, match="share no valid baseline point"):
        regressions(audited(tmp_path, row(8, 400)), audited(tmp_path, row(8, 400, inputs=64)))


def cell(*values):
    return st.sampled_from(["", *values])


COLUMNS = {
    "engine": cell("sglang", "vllm"),
    "concurrency": cell("1", "8", "64"),
    "request_rate": cell("2"),
    "gpus": cell("8", "16"),
    "isl": cell("0", "4096"),
    "osl": cell("0", "8", "512"),
    "output tok/s": cell("0", "100", "101", "2500.5"),
    "input tok/s": cell("0", "90000"),
    "tpot ms": cell("0", "20"),
    "p95 ttft ms": cell("100", "5000"),
    "duration_s": cell("0", "60"),
    "requests": cell("0", "100"),
    "accept length": cell("2.5"),
}
SHEETS = st.lists(st.tuples(*COLUMNS.values()), min_size=1, max_size=5).map(
    lambda rows: "".join(",".join(one) + "\n" for one in [COLUMNS, *rows])
)


@settings(max_examples=15)
@given(base=SHEETS, other=SHEETS, targets=st.sampled_from([{}, {"p95_ttft_ms": 800}]))
def test_any_two_sets_of_points_give_a_page(tmp_path_factory, base, other, targets):
    both = study(
        tmp_path_factory.mktemp("points"),
        {"a.csv": base, "b.csv": other},
        evidence="a.csv",
        targets=targets,
        demand={"peak_output_tokens_per_s": 3500},
        changes=[{"name": "other", "evidence": "b.csv", "applies": "something"}],
    )
    found = page(both)
    json.dumps(found.results, allow_nan=False)
    titles = [exhibit.title for make in found.exhibits.values() if (exhibit := make())]
    assert "None" not in " ".join([found.answer, *found.findings, *found.cautions, *titles])
    ids = [one["id"] for one in found.results["points"]]
    assert len(set(ids)) == len(ids)


def changed(folder, args=None, **hardware):
    files = {"a": jsonl(row(32, 1000)), "b": jsonl(row(32, 1500, args=args))}
    change = {"name": "x", "evidence": ["b"], "hardware": hardware}
    paid = PRICE | {"count": 8, "gpu": "H200"}
    return page(study(folder, files, evidence=["a"], hardware=paid, changes=[change]))


@pytest.mark.parametrize("args", [{"tp_size": 16}, {"disaggregation_mode": "decode"}])
def test_a_change_on_more_gpus_than_it_is_charged_for_is_no_lead(tmp_path, args):
    found = changed(tmp_path, args)
    assert found.results["changes"][0]["comparison"]["standing"] != "ahead"
    stated = changed(tmp_path, args, count=16).results["changes"][0]
    assert stated["comparison"]["standing"] == "behind"
    assert stated["proof"]["measured"] == approx(-1 / 3)


def test_another_gpu_at_the_base_s_price_is_called_out(tmp_path):
    assert any("at the price of the H200" in one for one in changed(tmp_path, gpu="B200").cautions)


def test_a_benchmark_through_a_pd_router_is_charged_for_both_pools(tmp_path):
    pools = {
        role: [{"model_path": "moe", "tp_size": tp, "disaggregation_mode": role}]
        for role, tp in (("prefill", 8), ("decode", 16))
    }
    files = {"a": jsonl(row(32, 1000, server_info=pools))}
    cost = page(study(tmp_path, files, hardware=PRICE)).results["cost"]
    assert cost["cost_per_million_output_tokens"] == approx(24 * 2 / 3.6)


def test_variants_that_use_the_same_labels_get_a_curve_each(tmp_path):
    def sweep(rate):
        rows = ((1, 8, rate), (1, 32, 3 * rate), (2, 8, rate / 2))
        return "config,concurrency,output tok/s\n" + "".join(f"c{n},{c},{r}\n" for n, c, r in rows)

    files, changes = (
        {"a.csv": sweep(100), "b.csv": sweep(150)},
        [{"name": "x", "evidence": "b.csv"}],
    )
    found = page(study(tmp_path, files, evidence="a.csv", hardware={"count": 8}, changes=changes))
    series = set(found.exhibits["cost_by_load"]().rows["series"])
    assert series == {"baseline, c1", "baseline, c2", "x, c1", "x, c2"}


@pytest.mark.parametrize(
    ("name", "spelt"),
    [
        ("4096in-8out", "requests of 4,096 tokens in and 8 out"),
        ("2000+50in-8out", "requests of 2,000 shared and 50 own tokens in and 8 out"),
        ("chat", "chat"),
        (None, None),
    ],
)
def test_a_workloads_short_name_is_spelt_out(name, spelt):
    assert workload_name(name) == spelt


def test_a_numbered_server_is_told_by_what_sets_it_apart():
    first, second = (
        point(label=f"settings {n}", args={"max_running_requests": 32 * n}) for n in (1, 2)
    )
    assert server_name(second, [first, second]) == "settings 2 (max_running_requests 64)"
    assert server_name(point(label="vLLM"), [first]) == "vLLM"


def test_each_workloads_comparison_says_which_workload_it_is(tmp_path):
    head = "concurrency,isl,osl,output tok/s\n"
    files = {
        name: head + "".join(f"{c},1024,1024,{c * a}\n{c},2048,512,{c * b}\n" for c in (8, 16, 32))
        for name, a, b in (("a.csv", 50, 20), ("b.csv", 40, 30))
    }
    change = {"name": "new", "evidence": ["b.csv"]}
    case = study(tmp_path, files, evidence=["a.csv"], hardware={"count": 8}, changes=[change])
    shown = page(case)
    text = " ".join([shown.answer, *shown.findings, *shown.cautions])
    assert "in-" not in text
    assert re.search(r"On requests of 2,048 tokens in and 512 out, [^.]* new is ahead", text)
    assert re.search(r"On requests of 1,024 tokens in and 1,024 out, [^.]* new is behind", text)
    assert "2048in-512out" in shown.exhibits["comparison"]().rows["workload"]
