"""Verdicts on real deployments, and predictions against what was measured afterwards."""

import gzip
import json

import pytest

from audit_lib import open_audit
from audit_lib.params.loading import parse_params
from audit_lib.roadmap.diagnosis import diagnose
from tests.roadmap.files import ids, measure

pytestmark = pytest.mark.corpus


def diagnosis_of(*paths):
    params = parse_params({"name": "case", "evidence": list(map(str, paths))}, paths[0])
    return diagnose(measure(params.variants()["baseline"]))


def test_every_reference_verdict(corpus):
    for name, case in json.loads((corpus / "verdicts.expected.json").read_text())["cases"].items():
        found = diagnosis_of(*(corpus / path for path in case["evidence"]))
        verdict = found.verdict
        assert verdict.constraint in case.get("constraint", [verdict.constraint]), name
        assert verdict.constraint not in case.get("not", []), name
        assert verdict.confidence in case.get("confidence", [verdict.confidence]), name
        assert verdict.scale_out != "buy", name
        if "first_saving" in case:
            assert set(found.items[0].set_flags) & set(case["first_sets_one_of"]), name
            low, high = case["first_saving"]
            assert low <= found.items[0].saving.expected <= high, name


def test_the_graph_fix_takes_effect_and_predicts_the_sibling_run(corpus):
    """The server drops sizes that do not divide by 4, or that exceed its cap of 189 a rank."""
    found = diagnosis_of(corpus / "logs/qwen3-235b-npu-c756-over-graph.log.gz")
    item = found.items[0]
    largest = max(item.set_flags["--cuda-graph-bs"])
    assert (largest % 4, largest >= 186) == (0, True)
    assert item.set_flags["--max-running-requests"] >= 4 * largest
    assert item.saving.low < 1 - 3186 / 4530 < item.saving.high
    assert found.verdict.next_constraint == "kv_memory"


def test_an_unchunked_server_that_prefills_one_prompt_a_pass_gets_a_larger_budget(corpus):
    """Its prompts of 2,048 tokens each fill --max-prefill-tokens, and two need over 4,096."""
    found = diagnosis_of(corpus / "logs/qwen3-235b-npu-c576-in-graph.log.gz")
    ((flag, budget),) = found.items[0].set_flags.items()
    assert (flag, budget > 4096) == ("--max-prefill-tokens", True)


def test_two_logs_of_one_server_agree_on_the_fixed_cost_of_a_pass(corpus):
    """Every pass has 2,048 tokens, so neither log shows what a larger one would save."""
    parts = []
    for log in corpus.glob("logs/qwen3-235b-npu-*"):
        found = diagnosis_of(log)
        (saving,) = (one.saving_alone for one in found.items if one.id == "prefill_batch")
        assert saving.low <= 0
        parts.append(saving.expected / found.ledger.share(phase="prefill"))
    assert parts[0] == pytest.approx(parts[1], abs=0.1)


def test_graphs_are_not_advised_where_decode_is_negligible(corpus):
    found = diagnosis_of(*corpus.glob("*/v4flash-h100x16-a2anone-prefill.*"))
    assert "all_to_all" in ids(found)
    assert not {"cuda_graphs", "cuda_graph_batch", "speculation_on"} & set(ids(found))


def test_deepep_wins_prefill_and_loses_decode_so_the_mix_decides(corpus, tmp_path):
    def sweeps(backend):
        return [str(corpus / f"bench/v4flash-h100x16-{backend}-*")]

    params = {"name": "mix", "evidence": sweeps("a2anone")}
    params |= {"changes": [{"name": "deepep", "evidence": sweeps("deepep")}]}
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    audit = open_audit(tmp_path / "params.yaml", out_dir=tmp_path)
    for prompt, pays in ((200, False), (20_000, True)):
        mix = audit.what_if({"workload.input_tokens": prompt, "workload.output_tokens": 1000})
        results = mix.results()
        assert (results["changes"][0]["mix"]["saving"] > 0) == pays
        assert (results["roadmap"][0]["measured_as"] == "deepep") == pays


def test_the_model_passes_through_a_sweep_that_has_a_log_too(corpus):
    found = diagnosis_of(*corpus.glob("*/v4flash-h100x16-a2anone-decode.*"))
    predicted = found.search.start.prediction.output_tokens_per_s
    assert predicted == pytest.approx(found.pools[0].point.output_tokens_per_s, rel=1e-3)


def test_an_idle_prefill_pool_is_checked_by_its_idle_time(corpus):
    """The pool runs no decode batch, so neither the batch nor the time per token can move."""
    item = diagnosis_of(*corpus.glob("logs/minimax-gb300-pd-tp2-[dp]*")).items[0]
    assert (item.role, "idle" in item.verify) == ("prefill", True)
    assert "batch" not in item.verify
    assert "tokens" not in item.latency


def test_twice_the_batch_never_saves_more_than_half(corpus):
    item = diagnosis_of(corpus / "logs/r1-npu-pd-decode.log.gz").items[0]
    assert item.inputs["batch afterwards"] == 2 * item.inputs["batch today"]
    assert item.saving.high == pytest.approx(0.5)


def test_a_cap_is_called_a_possible_choice(corpus):
    verdict = diagnosis_of(corpus / "logs/r1-npu-pd-decode.log.gz").verdict
    assert "deliberate choice" in verdict.doubts[0]


@pytest.mark.parametrize(
    ("name", "cap"),
    [
        ("h100x16-a2anone", 128),
        ("h100x16-a2anone", 256),
        ("h100x16-deepep", 128),
        ("h100x16-deepep", 256),
        ("h200x8", 128),
    ],
)
def test_doubling_the_batch_saves_what_the_next_point_measured(corpus, tmp_path, name, cap):
    """The sweep is cut at `cap`, as if the server were capped there. With -s, prints both."""
    with gzip.open(corpus / f"bench/v4flash-{name}-decode.jsonl.gz", "rt") as file:
        rows = {row["max_concurrency"]: row for row in map(json.loads, file)}
    kept = [row for load, row in rows.items() if load <= cap]
    for info in (row["server_info"] for row in kept):
        info["max_running_requests"] = cap
        for state in info["internal_states"]:
            state["effective_max_running_requests_per_dp"] = cap // info["dp_size"]
    (tmp_path / "bench.jsonl").write_text("\n".join(map(json.dumps, kept)))
    saving = diagnosis_of(tmp_path / "bench.jsonl").items[0].saving
    measured = 1 - rows[cap]["output_throughput"] / rows[2 * cap]["output_throughput"]
    print(name, cap, [f"{share:.0%}" for share in (*saving, measured)])
    assert saving.low <= measured <= saving.high


def test_a_queue_for_prefill_is_not_said_to_wait_at_the_cap(corpus):
    """Every decode line at the cap of 32 has an empty queue. The client kept 512 in flight."""
    found = diagnosis_of(*corpus.glob("*/v4flash-h100x16-a2anone-decode.*"))
    (reason,) = (one.reason for one in found.symptoms if one.name == "capped")
    assert "cap of 32" in reason
    assert "wait" not in reason
    (idle,) = (part for part in found.ledger.parts if part.cause == "no_demand")
    assert "the client kept 512 in flight" in idle.note


def test_two_sweeps_name_their_workloads_and_share_a_notice(corpus, tmp_path):
    def files(kind):
        return [str(path) for path in corpus.glob(f"*/v4flash-h100x16-{kind}-*")]

    changes = [{"name": "deepep", "evidence": files("deepep")}]
    params = {"name": "case", "evidence": files("a2anone"), "changes": changes}
    (tmp_path / "params.yaml").write_text(json.dumps(params | {"hardware": {"count": 16}}))
    audit = open_audit(tmp_path / "params.yaml", out_dir=tmp_path)
    pools = audit.step("cost").table("differences").query("name == 'KV pool (tokens)'")
    assert dict(zip(pools["base"], pools["on"], strict=True)) == {
        "3,825,152": "requests of 1,024 tokens in and 1,024 out",
        "3,284,736": "requests of 4,096 tokens in and 8 out",
    }
    assert audit.step("load").answer()._repr_html_().count("own all-reduce does not apply") == 1
