"""An edit brings what SGLang needs in order to start, or is refused with the reason."""

import json
from dataclasses import replace

import pytest

from audit_lib.model import launch, recipes, rules
from audit_lib.model.deployment import Workers
from audit_lib.model.recipes import Refused
from audit_lib.model.recipes.edit import running
from tests.launch.helpers import DISPATCH, GLM, QWEN, V3, deployed

DEEPEP = "--attn-dp-size 8 --moe-a2a-backend deepep --cuda-graph-max-bs-decode 64"


@pytest.mark.parametrize(("role", "mode"), [("decode", "low_latency"), ("prefill", "normal")])
def test_eplb_fixes_deepep_s_mode_on_a_pool(role, mode):
    edit = recipes.eplb(deployed(f"{DEEPEP} --disaggregation-mode {role}"), role)
    assert edit.set_flags == {"--enable-eplb": True, "--deepep-mode": mode}


def test_eplb_is_refused_on_a_unified_server_with_deepep():
    assert "fixed placement" in recipes.eplb(deployed(DEEPEP), "unified").why


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("", None),  # 512 requests over an attention TP of 8 are 64 tokens for each GPU.
        ("--attn-dp-size 8", "512"),
        ("--attn-dp-size 4", "256"),
        ("--attn-dp-size 8 --max-running-requests 512 --speculative-algorithm EAGLE", "256"),
    ],
)
def test_deepep_gets_room_for_the_largest_graph(flags, limit):
    assert recipes.all_to_all(deployed(flags), "unified").set_env.get(DISPATCH) == limit


def test_a_larger_batch_raises_deepep_s_limit_as_far_as_its_kernels_go():
    assert recipes.batch(deployed(DEEPEP), "unified", 256).set_env == {DISPATCH: "256"}
    assert "at most 1,024" in recipes.batch(deployed(DEEPEP), "unified", 2048).why


def test_deepep_drops_a_pinned_runner_that_cannot_work_with_it():
    start = deployed("--moe-runner-backend flashinfer_trtllm", "B200", release="0.5.9")
    assert recipes.all_to_all(start, "unified").remove_flags == ("--moe-runner-backend",)


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        (deployed("--attn-dp-size 8 --moe-a2a-backend megamoe"), "megamoe"),
        (deployed(DEEPEP, config=GLM), "for this model"),
        (deployed(), "all-to-all"),
    ],
)
def test_two_batch_overlap_is_refused_where_sglang_raises(start, reason):
    assert reason in recipes.two_batch_overlap(start, "unified").why


@pytest.mark.parametrize(
    ("start", "backend"),
    [(deployed(), "flashmla"), (deployed(gpu="B200"), None), (deployed(config=QWEN), None)],
)
def test_an_fp8_cache_gets_a_backend_that_reads_it(start, backend):
    edit = recipes.kv_fp8(start, "unified")
    assert edit.set_flags["--kv-cache-dtype"] == "fp8_e4m3"
    assert edit.set_flags.get("--attention-backend") == backend


def test_an_fp8_latent_cache_is_never_moved_to_fa3():
    start = deployed("--kv-cache-dtype fp8_e4m3 --attention-backend flashmla")
    assert "widens" in recipes.flags(start, "unified", {"--attention-backend": "fa3"}).why


def test_rocm_s_fraction_is_typed_larger_than_it_is_reported():
    edit = recipes.memory_fraction(
        deployed("--mem-fraction-static 0.8", "MI300X"), "unified", 0.765
    )
    assert edit.set_flags == {"--mem-fraction-static": 0.9}


def test_dp_attention_lowers_a_typed_fraction():
    start = deployed("--mem-fraction-static 0.9 --cuda-graph-max-bs-decode 512")
    edit = recipes.flags(start, "unified", {"--attn-dp-size": 8})
    # Its graphs take 512 x 8 x 4.5 MiB more, which is 0.13 of an H200.
    assert edit.set_flags["--mem-fraction-static"] == 0.77


def test_the_graph_config_is_edited_since_it_wins_over_the_flag():
    start = deployed(
        """--cuda-graph-config '{"decode": {"max_bs": 32}, "prefill": {"max_bs": 9}}'"""
    )
    (flag, text), *others = recipes.batch(start, "unified", 128).set_flags.items()
    assert (flag, others) == ("--cuda-graph-config", [])
    assert json.loads(text) == {"decode": {"max_bs": 128}, "prefill": {"max_bs": 9}}


@pytest.mark.parametrize(
    ("release", "graph", "ranks"),
    [
        ("0.5.12", "--cuda-graph-max-bs", "--dp-size"),
        ("0.5.20", "--cuda-graph-max-bs-decode", "--dp-size"),
        ("0.5.23", "--cuda-graph-max-bs-decode", "--attn-dp-size"),
    ],
)
def test_flags_are_spelt_for_the_release(release, graph, ranks):
    assert recipes.batch(deployed(release=release), "unified", 640).set_flags == {graph: 640}
    assert recipes.dp_attention(deployed(release=release), "unified", 8).set_flags[ranks] == 8


@pytest.mark.parametrize(
    ("release", "variable", "mixes"),
    [("0.5.9", True, False), ("0.5.12", False, False), ("0.5.20", False, True)],
)
def test_speculation_keeps_the_batch_and_the_overlap(release, variable, mixes):
    start = deployed("--enable-mixed-chunk", release=release)
    edit = recipes.speculation(start, "unified", 2)
    after = running(edit.applied(start), "unified")
    assert (after.overlap, after.cap_per_rank, after.draft_tokens) == (True, 512, 3)
    assert ("SGLANG_ENABLE_SPEC_V2" in edit.set_env) == variable
    assert bool(after.args.get("enable_mixed_chunk")) == mixes


@pytest.mark.parametrize(
    ("architecture", "algorithm", "separate"),
    [
        ("DeepseekV3ForCausalLM", "eagle", False),
        ("DeepseekV41ForCausalLM", "dspark", False),
        ("KimiK25ForConditionalGeneration", "eagle3", True),
        ("KimiK3ForConditionalGeneration", "dspark", True),
    ],
)
def test_each_model_drafts_in_the_way_that_sglang_has_for_it(architecture, algorithm, separate):
    start = deployed(config=V3 | {"architectures": [architecture]})
    edit = recipes.speculation(start, "unified", 3)
    after = running(edit.applied(start), "unified")
    assert (after.speculation, after.draft_tokens) == (algorithm, 4)
    assert ("DRAFT_MODEL_PATH" in " ".join(edit.notes)) == separate


def test_a_chunk_is_for_each_rank():
    edit = recipes.prefill_chunk(deployed("--attn-dp-size 8"), "unified", 4096)
    assert edit.set_flags == {"--chunked-prefill-size": 32768}


def test_fp8_experts_are_not_cut_finer_than_their_blocks():
    start = replace(deployed(config=QWEN), main=Workers(deployed("--tp-size 4").main.settings))
    assert recipes.parallel(start, "unified", tp=8).set_flags == {"--tp-size": 8, "--ep-size": 2}


def test_a_wide_server_keeps_its_fp8_dense_layers_whole():
    """18,432 columns over 32 GPUs are 576, which is no multiple of a block of 128."""
    assert (
        "--moe-dense-tp-size" not in recipes.parallel(deployed(DEEPEP), "unified", tp=16).set_flags
    )
    assert (
        recipes.parallel(deployed(DEEPEP), "unified", tp=32).set_flags["--moe-dense-tp-size"] == 1
    )


def test_two_pools_keep_the_same_cache_format():
    start = recipes.split(deployed(), prefills=2)
    after = recipes.kv_fp8(start, "decode").applied(start)
    pools = [running(after, role).args for role in ("prefill", "decode")]
    assert [(one["kv_cache_dtype"], one["page_size"]) for one in pools] == [("fp8_e4m3", 64)] * 2
    assert launch.router_command(after).count("--prefill") == 2


def test_what_is_already_so_is_no_edit():
    found = recipes.kv_fp8(deployed("--kv-cache-dtype fp8_e4m3"), "unified")
    assert isinstance(found, Refused)
    assert found.already


@pytest.mark.parametrize(
    ("flags", "gpu", "fraction"),
    [("", "H200", 0.886), ("--attn-dp-size 8", "H200", 0.758), ("", "H100", 0.798)],
)
def test_the_default_fraction_follows_sglang_s_formula(flags, gpu, fraction):
    """16 GiB is kept free, and 18 GiB more for the graphs of eight attention ranks."""
    start = deployed(flags, gpu)
    found = rules.resolve(start.main.settings, start.release, start.gpu, start.model)
    assert found.mem_fraction == pytest.approx(fraction, abs=0.002)


def test_room_for_a_prefill_pass_never_lowers_the_token_budget():
    unchunked = deployed("--chunked-prefill-size -1 --max-prefill-tokens 8192")
    assert isinstance(recipes.prefill_pass(unchunked, "unified", 4096), recipes.Refused)
    edit = recipes.prefill_pass(unchunked, "unified", 8192)
    assert edit.applied(unchunked).main.settings.args["max_prefill_tokens"] == 8193
