"""The example's files, read as evidence, against one another and against the hardware."""

import json
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

from audit_lib.example import write_evidence
from audit_lib.example.forward import Batch, timing
from audit_lib.example.scenarios import scenario_for
from audit_lib.example.scheduler import run_sweep
from audit_lib.model import floor, memory
from audit_lib.params.loading import load_params
from audit_lib.params.synthetic import Bottleneck, Synthetic
from tests.experts.dumps import study_of

EXAMPLE = load_params(Path(__file__).parents[2] / "params" / "example.yaml")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("example")
    write_evidence(EXAMPLE.synthetic, path)
    return path


@pytest.fixture(scope="module")
def measured(folder):
    return study_of(folder, targets={"concurrency": 128}).measured()


@pytest.fixture(scope="module")
def watched(folder, measured):
    """The benchmark row and the log episode of the last run at concurrency 128."""
    rows = [json.loads(line) for line in (folder / "benchmark.jsonl").read_text().splitlines()]
    episodes = measured.serving.main.episodes
    return [pair for pair in zip(rows, episodes, strict=True) if pair[0]["max_concurrency"] == 128][
        -1
    ]


def test_the_same_spec_gives_the_same_bytes(folder, tmp_path):
    write_evidence(EXAMPLE.synthetic, tmp_path)
    first, second = ({p.name: p.read_bytes() for p in one.iterdir()} for one in (folder, tmp_path))
    assert first == second
    assert sum(map(len, first.values())) < 6e6


def test_every_file_is_read_and_marked_where_its_format_has_room(measured):
    files = measured.evidence.files
    assert [
        (one.name, one.problem, one.warnings) for one in files if one.problem or one.warnings
    ] == []
    assert len({one.kind for one in files} - {None}) == 10
    assert [Path(one.name).name for one in files if not one.synthetic] == ["nvidia-smi.csv"]
    assert (measured.setup.hardware, measured.setup.cautions) == ("8 H200", ())


def test_the_log_the_benchmark_and_the_scrapes_agree(measured, watched):
    row, episode = watched
    (scrape,) = measured.serving.scrapes
    assert episode.whole.output_tokens_per_s == pytest.approx(row["output_throughput"], rel=0.03)
    assert scrape.output_tokens == row["total_output_tokens"]
    assert scrape.prompt_tokens == row["total_input_tokens"]
    assert scrape.ttft.mean == pytest.approx(row["mean_ttft_ms"])
    assert row["mean_itl_ms"] == pytest.approx(row["mean_tpot_ms"], rel=0.01)
    assert episode.whole.cache_hit_share == pytest.approx(scrape.cache_hit_share, abs=0.01)


def test_the_traces_agree_with_the_log_and_the_telemetry(measured, watched):
    decode = measured.timeline.phases["decode"]
    assert decode.step_ns / 1e6 == pytest.approx(watched[1].steady.step_ms, rel=0.05)
    busy = decode.parts.share(decode.parts.busy_ns)
    assert measured.serving.gpus.utilisation == pytest.approx(busy, abs=0.02)


def test_the_gpus_look_busy_while_a_slow_host_wastes_a_third_of_each_step(measured):
    decode, late = measured.timeline.phases["decode"], measured.timeline.late_ranks
    assert measured.serving.gpus.utilisation == pytest.approx(0.95, abs=0.02)
    assert decode.parts.share(decode.parts.host_ns) > 1 / 3
    assert late["rank", "cause"].row(0) == (3, "host")


def test_the_logged_pool_is_what_the_model_and_the_gpu_allow(measured):
    pool = measured.setup.pool
    assert pool.logged.kv_bytes_per_token == pytest.approx(
        memory.derived_kv_bytes_per_token(pool), 0.01
    )
    assert pool.logged.weight_bytes == pytest.approx(memory.derived_weight_bytes(pool), 0.02)


@pytest.mark.parametrize("bottleneck", ["capacity", "expert_imbalance"])
def test_no_step_beats_the_hardware_floor(measured, bottleneck):
    pool, scenario = measured.setup.pool, scenario_for(Synthetic(bottleneck=bottleneck, fixed=True))
    for size in 1, 4, 32, 256:
        decode = timing(scenario, Batch(False, size, size, 2000 * size))
        assert decode.seconds > floor.decode_step(pool, size, 2000).seconds
    for prompts in 1, 8:
        prefill = timing(scenario, Batch(True, prompts, 1024 * prompts, prompts * 1024 * 512))
        assert prefill.seconds > floor.prefill_step(pool, 1024 * prompts, 1024).seconds


@pytest.mark.parametrize("bottleneck", sorted(set(get_args(Bottleneck)) - {"capacity"}))
def test_each_fix_raises_throughput_and_every_token_is_accounted_for(bottleneck):
    rates = []
    for fixed in False, True:
        scenario = scenario_for(Synthetic(bottleneck=bottleneck, fixed=fixed))
        run = run_sweep(replace(scenario, sweep=(scenario.focus,)), seed=0)[0]
        tokens = sum(request.output_tokens for request in run.requests)
        assert sum(step.batch.requests for step in run.steps) == tokens
        assert max(step.pool_used for step in run.steps) <= scenario.pool_tokens
        rates.append(tokens / (run.end - run.start))
    assert rates[1] > 1.4 * rates[0]
