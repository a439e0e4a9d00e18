"""The ledger, pricing, the answer on buying, and the page."""

import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audit_lib.params import BASELINE
from audit_lib.present.pages.roadmap import page
from audit_lib.present.steps import STEPS, page_of
from audit_lib.present.svg import to_svg
from audit_lib.roadmap.ledger import missed_prefixes
from audit_lib.roadmap.study import Study
from tests.experts.dumps import study_of
from tests.roadmap import scenarios as s
from tests.roadmap.files import Deployment, ids, measure
from tests.roadmap.scenarios import H200, diagnosed


def test_the_ledger_of_a_benchmark_follows_from_its_token_times(tmp_path):
    """32 requests at 20 ms make 1,600 tokens/s, so at 1,200 decode takes three quarters."""
    server = Deployment(tmp_path, tp_size=8).bench(32, 1200, 25, itl=20)
    ledger = server.diagnose(hardware=H200).ledger
    assert ledger.share(phase="decode") == pytest.approx(0.75)
    assert ledger.share("unexplained") == pytest.approx(1)
    assert (ledger.cost_per_million, ledger.unit) == (pytest.approx(16 / 3600 / 1200 * 1e6), "USD")


@given(
    loads=st.lists(
        st.tuples(st.sampled_from([1, 8, 64, 512]), st.integers(20, 9000), st.integers(0, 200)),
        min_size=1,
        max_size=3,
    ),
    lengths=st.sampled_from([(1, 512), (4096, 1), (1024, 512)]),
    role=st.sampled_from(["null", "prefill", "decode"]),
    cap=st.sampled_from([4, 64, 4096]),
    graphs=st.sampled_from([None, 8, 256]),
    pool=st.sampled_from([5000, 10**6]),
)
def test_any_sweep_gives_a_ledger_that_adds_up(loads, lengths, role, cap, graphs, pool):
    with tempfile.TemporaryDirectory() as folder:
        args = {"disaggregation_mode": role, "max_running_requests": cap, "tp_size": 8}
        server = Deployment(Path(folder), graphs=graphs, pool=pool, **args)
        for load in loads:
            server.bench(*load, lengths=lengths)
        found = server.model().diagnose(hardware=H200)
    assert found.ledger.share() == pytest.approx(1)
    assert all(part.share > 0 for part in found.ledger.parts)
    low, expected, high = found.combined_saving() or (0, 0, 0)
    assert max(0, low) <= expected <= high < 1
    assert found.verdict.scale_out != "buy"


def test_a_cache_that_is_perfect_but_for_rounding_repeats_no_prefill():
    assert missed_prefixes(SimpleNamespace(ideal_hit=0.494791666, cache_hit=0.494791662)) == 0


def test_a_traced_gap_is_its_share_of_the_step():
    assert diagnosed(s.no_overlap).ledger.share("host") == pytest.approx(15 / 40, abs=0.04)


def test_a_traced_gap_of_unknown_cause_stays_unexplained(tmp_path):
    """The GPU runs no kernel for 15 of every 40 ms, and the trace does not show why."""
    server = Deployment(tmp_path, tp_size=8, pool=200_000).start().decode(60, 64, 40, usage=0.6)
    server.trace({s.MOE: 25_000}, gap=("unnamed", 15_000))
    path = tmp_path / "DECODE-TP-0.trace.json"
    trace = json.loads(path.read_text())
    trace["traceEvents"] = [one for one in trace["traceEvents"] if one["cat"] != "cuda_runtime"]
    path.write_text(json.dumps(trace))
    ledger = server.model().diagnose(hardware=H200).ledger
    assert ledger.share("unexplained") == pytest.approx(15 / 40, abs=0.04)


def test_the_largest_kind_of_kernel_is_given_as_a_share_of_its_phase(tmp_path):
    """A step of 10 ms has 4 ms of experts, 2 ms of other work, 2 ms of transfer and a gap."""
    kernels = {s.MOE: 4000, s.GEMM: 2000, s.ALL_REDUCE: 2000}
    server = Deployment(tmp_path).trace(kernels, gap=("scheduler.process_batch_result", 2000))
    (reason,) = (one.reason for one in server.diagnose().symptoms if one.name == "slow_kernels")
    share = re.search(r"MoE GEMM, which takes (\d+)% of decode", reason)
    assert int(share[1]) == pytest.approx(40, abs=1)


def test_a_trace_alone_gives_each_phase_its_own_ledger_and_no_saving(tmp_path):
    server = Deployment(tmp_path).trace({s.MOE: 5000}, gap=("scheduler.process_batch_result", 5000))
    found = server.trace({s.GEMM: 2000}, step="EXTEND bs=2 toks=900").diagnose()
    assert not found.ledger.overall
    assert [found.ledger.share(phase=p) for p in ("prefill", "decode")] == pytest.approx([1, 1])
    assert (found.verdict.constraint, found.combined_saving()) == ("host", None)
    assert found.verdict.confidence != "high"
    weighed = server.diagnose(workload={"input_tokens": 900, "output_tokens": 64}).ledger
    assert weighed.overall
    assert weighed.share(phase="prefill") == pytest.approx(2 / 12, abs=0.02)


def test_pd_pools_are_weighed_by_their_gpus(tmp_path):
    decode = Deployment(tmp_path, tp_size=6, disaggregation_mode="decode", port=1)
    prefill = Deployment(tmp_path, tp_size=2, disaggregation_mode="prefill", port=2)
    prefill.start()
    for _ in range(400):
        prefill.prefill(100, 8192, queue=9)
    decode.write("prefill.log", "\n".join(prefill.lines))
    ledger = decode.start().decode(50, 64, 20).diagnose().ledger
    assert ledger.share(phase="prefill") == pytest.approx(0.25, abs=0.01)


def test_a_saving_is_cash_only_when_a_replica_can_go(tmp_path):
    def money(peak):
        demand = {"peak_output_tokens_per_s": peak}
        return s.capped(tmp_path / str(peak), "1.0.1", hardware=H200, demand=demand).items[0].money

    assert money(1000).kind == "headroom"
    # Three replicas of 1,333 tokens/s become two.
    assert (money(3500).kind, money(3500).per_month.expected) == ("cash", 8 * 2 * 730)


def test_a_healthy_server_still_gets_its_best_change():
    found = diagnosed(s.near_the_floor)
    assert (found.verdict.constraint, ids(found)[0]) == ("capacity", "speculation_on")
    assert "a step yields" in found.items[0].assumes


def test_a_few_seconds_of_log_give_low_confidence(tmp_path):
    server = Deployment(tmp_path, graphs=32).start().decode(3, 30, 8).decode(5, 67, 32)
    verdict = server.diagnose().verdict
    assert (verdict.constraint, verdict.confidence) == ("host", "low")
    assert verdict.settle is not None


def test_arranging_prices_the_items_again_and_changes_the_command():
    found = diagnosed(s.slow_experts)
    assert ids(found)[:2] == ["moe_backend", "speculation_on"]
    assert "deep_gemm" in found.launch[0].command
    fewer = found.arranged(["speculation_on", "nothing"])
    assert ids(fewer) == ["speculation_on"]
    assert fewer.combined_saving() == found.items[1].saving_alone
    assert "deep_gemm" not in fewer.launch[0].command


def test_results_are_plain_json_with_the_fixed_keys():
    results = json.loads(json.dumps(diagnosed(s.explicit_graph_list).results(), allow_nan=False))
    assert {"constraint", "confidence", "scale_out"} <= set(results["verdict"])
    first = results["roadmap"][0]
    assert first["set_flags"]["--cuda-graph-bs-decode"] == [48, 56, 60, 63, 64]
    assert (first["basis"], first["set_env"]) == ("modelled", {})
    assert list(first["saving"]) == ["low", "expected", "high"]


def test_the_page_states_the_answer_and_draws_its_chart(tmp_path):
    server = Deployment(tmp_path, max_running_requests=32, tp_size=8)
    server.bench(16, 800, 20).bench(32, 1333, 24).bench(128, 1335, 24, ttft=36_000)
    shown = page(Study(server.params(hardware=H200), measure), BASELINE)
    assert "First, raise the cap on running requests, which should save 3" in shown.answer
    exhibits = {name: make() for name, make in shown.exhibits.items()}
    assert all(exhibit.rows.height for exhibit in exhibits.values())
    assert "Raise the cap" in to_svg(exhibits["savings"])


def test_every_item_links_to_an_exhibit_that_exists(tmp_path):
    study = Study(Deployment(tmp_path).model().params(), measure)
    for item in (item for scenario in s.ALL for item in diagnosed(scenario).items):
        assert item.exhibit in page_of(item.step, study).exhibits, item.id


def test_the_page_without_evidence_names_the_capture(tmp_path):
    shown = page(Study(Deployment(tmp_path).model().params(), measure))
    assert not shown.measured
    assert shown.results["verdict"]["constraint"] == "unknown"
    assert "server.log" in shown.missing[0].command
    assert [name for name, make in shown.exhibits.items() if make()] == ["wont_help"]


def test_capture_commands_use_the_servers_own_port(tmp_path):
    found = Deployment(tmp_path, port=21000).start().decode(700, 4, 12).bench(4, 330, 12).diagnose()
    study = study_of(tmp_path)
    captures = [one for step in STEPS for one in page_of(step, study).missing]
    commands = "\n".join(one.command for one in [*captures, found.verdict.settle])
    assert "127.0.0.1:21000/start_profile" in commands and "30000" not in commands


def test_a_copy_on_the_gpu_is_not_counted_as_waiting_for_the_cpu(tmp_path):
    """A step of 10 ms has 6 ms of experts, a copy of 2 ms and a gap of 2 ms."""
    gap = ("scheduler.process_batch_result", 2000)
    server = Deployment(tmp_path).trace({s.MOE: 6000, "Memcpy DtoD": 2000}, gap=gap)
    path = tmp_path / "DECODE-TP-0.trace.json"
    trace = json.loads(path.read_text())
    for event in trace["traceEvents"]:
        event["cat"] = "gpu_memcpy" if event["name"].startswith("Memcpy") else event["cat"]
    path.write_text(json.dumps(trace))
    ledger = server.diagnose().ledger
    assert ledger.share("host") == pytest.approx(0.2, abs=0.03)
    assert ledger.share("unexplained") == pytest.approx(0.2, abs=0.03)
