"""Each lever appears where its fault is, with flags that take effect."""

import pytest

from audit_lib.roadmap.today import today_of
from audit_lib.roadmap.what_ifs import what_ifs
from tests.roadmap import scenarios as s
from tests.roadmap.files import Deployment, flags, ids, refused
from tests.roadmap.scenarios import diagnosed


@pytest.mark.parametrize(
    ("scenario", "constraint", "first", "change"),
    [
        (s.capped, "admission", "max_running_requests", "--max-running-requests"),
        (s.token_limit, "kv_memory", "kv_pool", "--max-total-tokens"),
        (s.memory_to_spare, "kv_memory", "kv_pool", "--mem-fraction-static"),
        (s.pool_full, "kv_memory", "dp_attention", "--attn-dp-size"),
        (s.cache_off, "prefill", "prefix_cache", "--disable-radix-cache"),
        (s.cache_too_small, "kv_memory", "hicache", "--enable-hierarchical-cache"),
        (s.small_prefill_passes, "prefill", "prefill_batch", "--chunked-prefill-size"),
        (s.long_unchunked_prompts, "prefill", "chunked_prefill", "--chunked-prefill-size"),
        (s.gathering_all_tokens, "prefill", "all_to_all", "--moe-a2a-backend"),
        (s.no_overlap, "host", "overlap_schedule", "--disable-overlap-schedule"),
        (s.slow_scheduler, "host", "batching_policy", "--stream-interval"),
        (s.slow_grammar, "host", "grammar_backend", "--grammar-backend"),
        (s.blocking_copies, "host", "pinned_transfers", None),
        (s.slow_output_workers, "host", "tokenizer_workers", "--tokenizer-worker-num"),
        (s.slow_experts, "kernel", "moe_backend", "--moe-runner-backend"),
        (s.slow_attention, "kernel", "attention_backend", "--attention-backend"),
        (s.wide_weights, "kernel", "weight_quantisation", "--quantization"),
        (s.custom_all_reduce_off, "communication", "all_reduce", "--disable-custom-all-reduce"),
        (s.exposed_dispatch, "communication", "all_to_all_off", "--moe-a2a-backend"),
        (s.moving_experts, "expert_imbalance", "eplb", "--enable-eplb"),
        (s.few_requests, "underload", "pool_traffic", None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_fix_for_the_fault_leads(scenario, constraint, first, change):
    found = diagnosed(scenario)
    item = found.items[0]
    assert (found.verdict.constraint, item.id) == (constraint, first)
    assert change in (*item.set_flags, *item.remove_flags) if change else not item.automatic
    for item in found.items:
        assert all(
            (item.action, item.evidence, item.latency, item.risk, item.verify, item.rollback)
        )
        assert (item.saving is None) == (item.basis == "not estimated") == (item.formula == "")
        if item.saving:
            assert max(0, item.saving.low) <= item.saving.expected <= item.saving.high < 1
    assert sum(part.share for part in found.ledger.parts) == pytest.approx(1)
    assert min(part.share for part in found.ledger.parts) > 0


def test_an_explicit_graph_list_is_extended_in_sizes_that_the_server_keeps():
    """Attention TP is 4, so the server dropped 63. It captures nothing above a rank's cap."""
    item = diagnosed(s.explicit_graph_list, "0.5.9").items[0]
    sizes = (48, 56, 60, 63, 64)
    assert item.set_flags == {"--max-running-requests": 2 * 64, "--cuda-graph-bs": sizes}
    assert item.rollback == "Restart with --max-running-requests 126 --cuda-graph-bs 48 63."


def test_old_releases_also_need_the_largest_size_beside_the_list():
    assert flags(diagnosed(s.explicit_graph_list, "0.4.10"))["--cuda-graph-max-bs"] == 64


def test_a_higher_cap_brings_graphs_to_match_and_is_at_most_twofold():
    wanted = {"--max-running-requests": 64, "--cuda-graph-max-bs-decode": 64}
    assert flags(diagnosed(s.capped)) == wanted


def test_one_measured_batch_leaves_open_what_twice_the_batch_saves(tmp_path):
    """A step may double with its batch and save nothing, or stay as it is and save half."""
    server = Deployment(tmp_path, max_running_requests=32).bench(128, 1335, 24, ttft=36_000)
    saving = server.diagnose().items[0].saving
    assert (saving.low, saving.high) == pytest.approx((0, 0.5), abs=0.08)


@pytest.mark.parametrize("step_ms", [19, 24, 31, 37, 56])
def test_a_change_that_at_worst_saves_nothing_is_in_the_launch_command(tmp_path, step_ms):
    """A step that doubles with its batch saves exactly nothing, which is no loss."""
    server = Deployment(tmp_path, max_running_requests=32).start()
    found = server.decode(40, 32, step_ms, queue=90).diagnose()
    assert found.items[0].saving.low == 0
    assert "--max-running-requests 64" in found.results()["verdict"]["launch"][0]["command"]


def test_a_what_if_has_the_roadmaps_price(tmp_path):
    """DP attention has to choose the graphs anew, and they then cover the batch."""
    server = Deployment(tmp_path, "1.0.1", graphs=64, tp_size=8, pool=600_000).start()
    found = server.decode(8, 60, 28).decode(60, 192, 54).model().diagnose(hardware=s.H200)
    measured = found.pools[0].measured
    costs = {one.change: one.prediction for one in what_ifs(measured, today_of(measured))}
    left = costs["Attention DP 8"].cost_per_million / costs["Today's set-up"].cost_per_million
    tried = [one.saving.expected for id_, one, *_ in found.search.tried() if id_ == "dp_attention"]
    assert 1 - left == pytest.approx(tried[0])


def test_graphs_that_already_cover_the_higher_cap_are_left_alone(tmp_path):
    server = Deployment(tmp_path, graphs=128, max_running_requests=32)
    found = server.bench(32, 1333, 24).bench(128, 1335, 24, ttft=36_000).diagnose()
    assert flags(found) == {"--max-running-requests": 64}


def test_the_tpot_target_limits_the_cap_or_rules_it_out(tmp_path):
    lower = s.capped(tmp_path / "a", "1.0.1", targets={"p95_tpot_ms": 32})
    assert 32 < flags(lower)["--max-running-requests"] < 64
    none = s.capped(tmp_path / "b", "1.0.1", targets={"p95_tpot_ms": 27})
    assert none.items == ()
    assert "the target is 27 ms" in refused(none, "cap")


def test_a_cap_above_the_target_load_does_not_bind(tmp_path):
    found = s.capped(tmp_path, "1.0.1", targets={"concurrency": 16})
    assert found.verdict.constraint != "admission"


def test_the_mean_queue_is_not_added_to_the_largest_batch():
    """The queue is longest when the batch is smallest, so their sum was never in flight."""
    assert "The queue averages" in diagnosed(s.pool_full).verdict.reasons[0]


def test_the_chunk_size_is_given_for_all_dp_ranks():
    item = diagnosed(s.small_prefill_passes).items[0]
    assert item.set_flags == {"--chunked-prefill-size": 2 * 1024 * 2}


@pytest.mark.parametrize("chunk", [-1, 8192])
def test_passes_that_stop_at_the_token_budget_get_a_larger_one(tmp_path, chunk):
    server = Deployment(tmp_path, chunked_prefill_size=chunk, max_prefill_tokens=2048).start()
    found = server.busy(20, 32, 20, [(100, 2048)] * 12, queue=20).diagnose()
    (item,) = (one for one in found.items if one.id == "prefill_batch")
    assert set(item.set_flags) == {"--max-prefill-tokens"}
    assert item.set_flags["--max-prefill-tokens"] > 2 * 2048
    assert "2,048" in item.action


def test_mixing_is_refused_where_speculation_turns_it_off():
    old = diagnosed(s.prefill_pauses_decode, "0.5.9", speculative_algorithm="EAGLE")
    assert "speculative" in refused(old, "Mixing")
    assert "mixed_chunk" not in ids(old)
    assert "mixed_chunk" in ids(diagnosed(s.prefill_pauses_decode, speculative_algorithm="EAGLE"))


def test_what_is_already_on_is_not_advised():
    assert "mixed_chunk" not in ids(diagnosed(s.prefill_pauses_decode, enable_mixed_chunk=True))
    assert "already" in refused(diagnosed(s.pool_full, kv_cache_dtype="fp8_e4m3"), "FP8")


def test_tokenizer_workers_are_refused_with_an_api_key_on_older_releases():
    found = diagnosed(s.slow_output_path, "0.5.9", slow_tokenizer=False, api_key="hunter2")
    assert "--tokenizer-worker-num" not in flags(found)
    assert "hunter2" not in str(found.results())


def test_two_batch_overlap_is_refused_with_deepep_v2():
    found = diagnosed(s.exposed_dispatch, backend="deepep_v2")
    assert "two_batch_overlap" not in ids(found)


def test_an_edit_that_leaves_the_graphs_alone_is_not_credited_with_them():
    """The flags list a graph of 63, but the server reported 48 as its largest."""
    assert ids(diagnosed(s.explicit_graph_list)) == ["cuda_graph_batch"]


def test_a_trace_of_prefill_passes_that_wait_for_the_cpu_gets_larger_passes(tmp_path):
    gap = ("scheduler.process_batch_result", 5000)
    server = Deployment(tmp_path).trace({s.GEMM: 2000}, step="EXTEND bs=2 toks=2048", gap=gap)
    found = server.diagnose()
    assert flags(found)["--chunked-prefill-size"] == 4096
    (item,) = (one for one in found.items if one.id == "prefill_batch")
    assert "If the server's prefill chunk is 2,048 tokens" in item.action


def test_graphs_that_are_off_are_called_no_help_where_prompts_take_the_time():
    found = diagnosed(s.gathering_all_tokens)
    assert "answers are only 8 tokens long" in refused(found, "CUDA graphs")


def test_traced_decode_without_graphs_is_not_argued_from_prefill(tmp_path):
    gap = ("scheduler.process_batch_result", 9000)
    server = Deployment(tmp_path).trace({s.GEMM: 2000}, gap=gap, graph=False)
    server.trace({s.GEMM: 200}, step="EXTEND bs=2 toks=900", gap=(gap[0], 90_000))
    (item,) = (one for one in server.diagnose().items if one.id == "cuda_graphs")
    assert "prefill" not in item.evidence
    assert (item.step, item.exhibit) == ("timeline", "phases")


def test_a_faster_kernel_points_to_the_chart_of_kernels():
    item = diagnosed(s.slow_experts).items[0]
    assert (item.id, item.step, item.exhibit) == ("moe_backend", "kernels", "classes")


def test_a_traced_fault_has_no_second_price_beside_that_of_its_fix():
    found = diagnosed(s.custom_all_reduce_off)
    (reason,) = (one.reason for one in found.symptoms if one.name == "own_all_reduce_off")
    assert found.items[0].saving
    assert "%" not in reason


def test_misses_that_cost_little_get_no_cache_in_host_memory(tmp_path):
    """Prefill takes 100 ms in every 3.3 s, so no cache can save 5%."""
    server = Deployment(tmp_path, pool=30_000).start()
    found = server.busy(20, 5, 80, [(100, 4224)], usage=0.7).shared_prefixes().diagnose()
    assert 0.02 < found.ledger.share("repeated_prefill") < 0.05
    assert "hicache" not in ids(found)


def test_graphs_are_advised_on_other_accelerators_too(tmp_path):
    server = Deployment(tmp_path, graphs=32, device="npu").start()
    assert ids(server.decode(20, 30, 8).decode(40, 67, 32).diagnose()) == ["cuda_graph_batch"]


def test_a_benchmark_of_random_prompts_is_not_told_to_cache_them(tmp_path):
    def advised(name):
        server = Deployment(tmp_path / name, disable_radix_cache=True)
        return ids(server.bench(32, 640, 50, itl=20, dataset_name=name).diagnose())

    assert "prefix_cache" in advised("sharegpt")
    assert "prefix_cache" not in advised("random")


def test_a_limit_that_is_met_outranks_ordinary_prefill(tmp_path):
    server = Deployment(tmp_path, pool=512, device="cpu", max_total_tokens=512).start()
    found = server.busy(30, 3, 20, [(220, 96)] * 4, queue=13, usage=0.95).diagnose()
    assert 0.4 < found.ledger.share(phase="prefill") < 0.5
    assert (found.verdict.constraint, found.verdict.next_constraint) == ("kv_memory", "prefill")


def test_a_cpu_server_gets_no_graphs_and_no_fp8():
    assert flags(diagnosed(s.token_limit)) == {"--max-total-tokens": 1024}


def test_quantisation_asks_for_an_accuracy_check_and_stays_out_of_the_command():
    found = diagnosed(s.wide_weights)
    assert found.items[0].lossy
    assert "accuracy" in found.items[0].risk
    assert found.launch == ()


def test_pools_are_separated_only_when_prefill_breaks_the_tpot_target():
    assert "pd_separation" in ids(diagnosed(s.long_unchunked_prompts))
    assert refused(diagnosed(s.prefill_pauses_decode), "Separate prefill")
