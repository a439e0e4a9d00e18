"""Real logs and scrapes, against what their clients and the corpus's own script measured."""

import json
import re

import pytest

from audit_lib.evidence.collect import collect
from audit_lib.evidence.traffic import TrafficTrace
from audit_lib.measure.traffic.shape import shape_of
from audit_lib.present.pages.load import page
from tests.serving.files import study_of

pytestmark = pytest.mark.corpus


@pytest.fixture(scope="module")
def reference(corpus):
    figures = json.loads((corpus / "serving.expected.json").read_text())
    return figures.get("files", figures)


def serving(corpus, *patterns):
    paths = [path for one in patterns for path in sorted(corpus.glob(one))]
    return study_of(paths).measured().serving


@pytest.mark.parametrize(
    "name",
    ["qwen3-235b-npu-c576-in-graph", "qwen3-235b-npu-c756-over-graph", "r1-npu-dp-mtp-with-bench"],
)
def test_episodes_agree_with_the_benchmarks_in_the_same_log(corpus, reference, name):
    file = f"logs/{name}.log.gz"
    cold, warm = (e for e in serving(corpus, file).main.episodes if e.kind != "warmup")
    first, second = (report["output_tok_s"] for report in reference[file]["bench_reports"])
    assert (cold.kind, warm.kind) == ("cold", "warm")
    assert warm.whole.output_tokens_per_s == pytest.approx(second, rel=0.005)
    assert cold.whole.output_tokens_per_s == pytest.approx(first, rel=0.06)


@pytest.mark.parametrize(("sweep", "tokens"), [("decode", "output"), ("prefill", "input")])
def test_half_the_ranks_give_the_clients_throughput(corpus, sweep, tokens):
    name = f"v4flash-h100x16-a2anone-{sweep}"
    measured = study_of(corpus.glob(f"*/{name}.*")).measured()
    assert (measured.serving.main.ranks_logged, measured.serving.main.ranks) == (8, 16)
    episodes = [episode for episode in measured.serving.main.episodes if episode.kind != "warmup"]
    logged = [getattr(episode.whole, f"{tokens}_tokens_per_s") for episode in episodes[-3:]]
    assert logged == pytest.approx([point.rate(tokens) for point in measured.points[-3:]], rel=0.05)


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("qwen3-235b-npu-c756-over-graph", "off"),
        ("qwen3-235b-npu-c576-in-graph", "on"),
        ("minimax-gb300-pd-tp2-decode", "on"),
        ("minimax-gb300-pd-tp2ep2-decode", "on"),
        ("v4flash-h100x16-a2anone-decode", "on"),
        ("r1-npu-pd-decode", "on"),
    ],
)
def test_step_time_at_the_top_batch(corpus, reference, name, state):
    file = f"logs/{name}.log.gz"
    expected = reference[file]["decode"][f"step_ms_near_top_batch_graph_{state}"]["median"]
    step = max(serving(corpus, file).main.main.steady.steps, key=lambda step: step.seconds)
    assert (step.graph, step.step_ms) == (state == "on", pytest.approx(expected, rel=0.02))


def test_the_prefill_pools_busy_share_is_what_its_gpus_report(corpus):
    found = serving(corpus, "logs/minimax-gb300-pd-tp2-*", "metrics/*nvidia-smi*")
    loads = {server.role: server.main.whole for server in found.concurrent}
    utilisation = [device.utilisation for device in found.gpus.devices]
    assert loads["prefill"].prefill_share == pytest.approx(utilisation[1], abs=0.02)
    assert loads["decode"].decode_share == pytest.approx(utilisation[2], abs=0.01)


@pytest.mark.parametrize(("name", "warned"), [("deepep", True), ("a2anone", False)])
def test_a_run_too_short_for_its_log_to_time_gets_a_caution(corpus, name, warned):
    notes = serving(corpus, f"logs/*{name}-prefill*").notes
    assert any("lasted under" in note for note in notes) is warned


def test_a_benchmarks_cached_probe_is_not_drawn_as_cache_hits(corpus):
    timeline = serving(corpus, "logs/*a2anone-prefill*").main.timeline
    assert timeline["cache_hit_share"].max() < 0.01 and timeline["queue"].min() == 0


def test_what_holds_the_queue(corpus):
    capped = serving(corpus, "logs/r1-npu-pd-decode*").main.main.steady
    assert capped.at_cap_share > 0.95 and capped.kv_limited_share < 0.05
    full = serving(corpus, "sglang-cpu/retraction/server.log").main.main.steady
    assert full.at_cap_share == 0 and full.kv_limited_share > 0.3 and full.retractions == 1


def test_three_servers_scrapes_in_one_folder(corpus, reference):
    windows = serving(corpus, "metrics/minimax*.prom").scrapes
    assert len(windows) == 3
    for window in windows:
        expected = reference[f"metrics/{window.files[1]}"]["minus_before"]
        assert window.files[0] == window.files[1].replace("after", "before")
        assert (window.requests, window.cached_tokens) == (1333, expected["cached_tokens"])
        assert window.itl.mean == pytest.approx(expected["itl_mean_ms"], abs=0.001)


@pytest.mark.parametrize("name", ["mooncake-conversation.jsonl.gz", "azure-2023-conv.csv.gz"])
def test_traffic(corpus, reference, name):
    (trace,) = collect([corpus / "traffic" / name]).of(TrafficTrace)
    shape, expected = shape_of(trace.requests, trace.block_tokens), reference[f"traffic/{name}"]
    assert shape.requests_per_s == pytest.approx(expected["requests_per_s"], abs=1e-4)
    assert shape.input.p99 == pytest.approx(expected["input_length"]["p99"])
    assert shape.ideal_cache_hit == pytest.approx(expected.get("ideal_hit_tokens"), abs=1e-4)


def test_every_log_makes_a_page(corpus):
    for path in [*corpus.glob("logs/*"), *corpus.glob("sglang-cpu/*/server.log")]:
        found = page(study_of([path]))
        titles = [one.title for draw in found.exhibits.values() if (one := draw())]
        assert not any(word in " ".join([found.answer, *titles]) for word in ("unknown", "None"))


def test_a_decode_sweep_is_diagnosed_from_its_own_log_and_launch(corpus):
    """The prefill sweep's log has most of the tokens, and under DeepEP it is the only log."""

    def measured(name):
        return study_of(sorted(corpus.glob(f"*/v4flash-h100x16-{name}-*"))).measured()

    loads = measured("a2anone").loads
    assert loads.operating.workload == "1024in-1024out"
    assert loads.now.server.files == ("v4flash-h100x16-a2anone-decode.log.gz",)
    assert loads.now.activity.decode_share == pytest.approx(0.73, abs=0.01)
    assert not measured("deepep").setup.settings.graphs_disabled


def test_the_diagnosis_and_the_load_page_quote_the_same_figures(corpus):
    study = study_of(corpus.glob("logs/*over-graph*"))
    found, verdict = page(study), study.diagnosis().verdict
    reason, load = verdict.reasons[0], found.results["load"]
    steps_and_batches = re.findall(r"\d+", found.exhibits["step_time"]().title)
    assert steps_and_batches == re.findall(r"\d+", reason)[-4:]
    share = f"{load['time_shares']['decode_off_graph']:.0%}"
    assert all(share in one for one in (reason, found.answer, found.exhibits["wall_time"]().title))
    assert all(f" {load['queue']:.0f}" in one for one in (verdict.next_reason, found.answer))
