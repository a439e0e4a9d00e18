"""Our commands and defaults against SGLang's own handling of arguments, on described GPUs."""

import json
from dataclasses import replace
from functools import partial

import pytest

from audit_lib import open_audit
from audit_lib.model import recipes, typed
from audit_lib.model.deployment import Workers
from audit_lib.model.precision import dtype_named
from audit_lib.model.recipes import Edit
from audit_lib.model.recipes.edit import running
from audit_lib.model.settings import ServerSettings
from audit_lib.roadmap.today import deployment_of
from tests.launch.helpers import GLM, QWEN, V3, command_of, deployed
from tests.roadmap import scenarios
from tests.sglang_cpu.arguments import sglang_arguments

pytestmark = pytest.mark.live

RECIPES = [
    partial(recipes.batch, size=640),
    partial(recipes.cap, size=20),
    partial(recipes.memory_fraction, fraction=0.8),
    partial(recipes.prefill_chunk, tokens=3000),
    partial(recipes.prefill_pass, tokens=3000),
    partial(recipes.speculation, steps=2),
    partial(recipes.weights, dtype="fp4"),
    partial(recipes.dp_attention, ranks=2),
    partial(recipes.parallel, tp=32),
    partial(recipes.parallel, ep=8),
    partial(recipes.parallel, pp=2),
    partial(recipes.all_to_all, on=False),
    partial(recipes.eplb, redundant=32),
    recipes.all_to_all,
    recipes.kv_fp8,
    recipes.two_batch_overlap,
    recipes.mixed_chunk,
    recipes.prefill_delayer,
    recipes.hierarchical_cache,
]
DEEPEP = "--attn-dp-size 8 --moe-a2a-backend deepep --cuda-graph-max-bs-decode 64"
STARTS = [
    ("", "H200", V3),
    ("", "B200", V3),
    ("", "MI355X", V3),
    ("--chunked-prefill-size -1 --max-prefill-tokens 2048", "H200", V3),
    ("--ep-size 2", "H100", QWEN),
    ("--ep-size 2", "B200", QWEN),
    ("--speculative-algorithm EAGLE --max-running-requests 256", "H200", V3),
    (DEEPEP, "H200", V3),
    (f"{DEEPEP} --disaggregation-mode decode", "H200", V3),
    (f"{DEEPEP} --disaggregation-mode prefill", "B200", V3),
]


@pytest.fixture(scope="module")
def sglang():
    with sglang_arguments() as arguments:
        yield arguments


def in_effect(settings):
    keys = ("attention_backend", "page_size", "chunked_prefill_size", "max_prefill_tokens")
    return {key: settings.args.get(key) for key in (*keys, "max_running_requests")} | {
        "layout": (settings.tp, settings.pp, settings.ep, settings.attn_dp, settings.all_to_all),
        "graph": None if settings.graphs_disabled else settings.largest_graph,
        "kv": dtype_named(settings.word("kv_cache_dtype")),
        "fused": settings.word("flashinfer_allreduce_fusion_backend"),
        "overlap": settings.overlap,
        "drafts": settings.draft_tokens,
        "mixed": bool(settings.args.get("enable_mixed_chunk")),
    }


def reported(sglang, deployment, config):
    """What SGLang makes of the command, which must be what our own rules expect."""
    command = command_of(deployment)
    answer = sglang.answer(command, deployment.gpu.name, config)
    assert answer.error is None, command
    theirs = ServerSettings.from_args(answer.settings)
    ours = running(deployment, theirs.role)
    assert in_effect(ours) == in_effect(theirs), command
    assert ours.mem_fraction == pytest.approx(theirs.mem_fraction, abs=0.01), command
    return theirs


def edited(start):
    for recipe in RECIPES:
        if isinstance(edit := recipe(start, start.main.settings.role), Edit):
            yield edit.applied(start)


@pytest.mark.parametrize(("flags", "gpu", "config"), STARTS)
def test_every_edit_starts_and_takes_effect(sglang, flags, gpu, config):
    start = deployed(flags, gpu, config)
    before = reported(sglang, start, config)
    afters = [reported(sglang, after, config) for after in edited(start)]
    assert len(afters) >= 8
    ignored = ("random_seed", "model_path")
    for after in afters:
        assert any(after.args[key] != before.args[key] for key in after.args if key not in ignored)


@pytest.mark.parametrize(("flags", "gpu", "config"), STARTS)
def test_a_report_leads_back_to_the_flags_that_were_typed(sglang, flags, gpu, config):
    start = deployed(flags, gpu, config)
    report = reported(sglang, start, config)
    back = typed.as_typed(report, start.release, start.gpu, start.model)
    again = reported(sglang, replace(start, main=Workers(back)), config)
    assert in_effect(again) == in_effect(report)
    pinned = back.args.keys() - start.main.settings.args.keys()
    assert {key for key in pinned if "speculative" not in key} <= {"model_path", "quantization"}


@pytest.mark.parametrize(
    ("flags", "config", "words"),
    [
        ("--cuda-graph-max-bs 8", V3, "--cuda-graph-max-bs"),
        ("--attn-dp-size 3", V3, "Error"),
        ("--attention-backend trtllm_mla", V3, "Blackwell"),
        ("--moe-a2a-backend megamoe --enable-two-batch-overlap", V3, "two-batch"),
        (f"{DEEPEP} --enable-two-batch-overlap", GLM, "no strategy"),
        (f"{DEEPEP} --enable-eplb", V3, "auto mode"),
        (f"{DEEPEP} --deepep-mode low_latency", V3, "1024 tokens"),
        ("--attn-dp-size 8 --moe-a2a-backend deepep", V3, "512 tokens"),
        ("", QWEN, "FP8 blocks"),
        (f"{DEEPEP} --tp-size 32 --nnodes 4", V3, "dense layer"),
    ],
)
def test_what_stops_sglang_is_known_to_our_rules(sglang, flags, config, words):
    start = deployed(flags, config=config)
    assert words in sglang.answer(command_of(start), "H200", config).error
    verdict = recipes.valid(start, "unified")
    assert isinstance(verdict, Edit) or not verdict.already


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_every_roadmap_item_starts_alone_and_with_the_others(sglang, scenario):
    found = scenarios.diagnosed(scenario)
    before = deployment_of(found.pools[0])
    commands = [launch.command for launch in found.launch]
    for item in found.items:
        if item.set_flags or item.remove_flags or item.set_env:
            after = before.edited(item.set_flags, item.remove_flags, item.set_env, role=item.role)
            commands.append(command_of(after, item.role))
    assert sglang.failures(commands, before.gpu.name if before.gpu else "H200", V3) == []


@pytest.mark.parametrize(
    ("config", "gpu", "lengths"),
    [
        (V3, "H100", (1000, 1000)),
        (V3, "H200", (8000, 1000)),
        (V3, "GB200", (1000, 4000)),
        (V3, "MI355X", (1000, 1000)),
        (QWEN, "H200", (4000, 1000)),
    ],
)
def test_every_plan_starts(sglang, tmp_path, config, gpu, lengths):
    (tmp_path / "config.json").write_text(json.dumps(config))
    params = {
        "name": "sizing",
        "model": {"config": "config.json"},
        "workload": dict(zip(("input_tokens", "output_tokens"), lengths, strict=True)),
        "demand": {"peak_output_tokens_per_s": 200_000},
        "targets": {"p95_tpot_ms": 80},
        "plan": {"gpu_prices": {gpu: 3}, "weights": ["fp8", "fp4"], "kv_cache": ["bf16", "fp8"]},
    }
    (tmp_path / "sizing.yaml").write_text(json.dumps(params))
    plans = open_audit(tmp_path / "sizing.yaml", out_dir=tmp_path).results()["plans"]
    servers = [one for plan in plans for one in plan["launch"] if "launch_server" in one]
    assert servers
    assert sglang.failures(servers, gpu, config) == []


@pytest.mark.corpus
@pytest.mark.parametrize("gpu", ["H200", "B200", "MI355X"])
def test_the_defaults_of_published_models(sglang, corpus, gpu):
    checked = 0
    for path in sorted((corpus / "models").glob("*.json")):
        config = json.loads(path.read_text())
        foreign = config["model_type"] == "deepseek_ref" or ("nvfp4" in path.name and gpu != "B200")
        start = deployed("--trust-remote-code", gpu, config)
        mend = recipes.valid(start, "unified")
        if not foreign and (isinstance(mend, Edit) or mend.already):
            reported(sglang, mend.applied(start) if isinstance(mend, Edit) else start, config)
            checked += 1
    assert checked >= 15
