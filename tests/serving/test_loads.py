"""Benchmarks and logs joined to their points. A synthetic scheduler writes both."""

import json

import pytest
import yaml
from polars import col
from pytest import approx

from audit_lib import open_audit
from audit_lib.evidence import packed, source
from audit_lib.measure.serving import spans
from tests.roadmap.files import Deployment
from tests.serving.files import study_of, write
from tests.serving.scheduler import Scheduler, arguments, poisson, stamp, wave


def audit_of(folder, **params):
    evidence = [str(path) for path in sorted(folder.iterdir()) if path.is_file()]
    (folder / "audit").mkdir(exist_ok=True)
    given = {"name": "test", "evidence": evidence, "hardware": {"count": 2}} | params
    (folder / "audit" / "params.yaml").write_text(yaml.safe_dump(given))
    return open_audit(folder / "audit" / "params.yaml", out_dir=folder / "audit", run_id="test")


def sweep(folder, name, loads, prompt, answer, start=0, flags=(), **scheduler):
    """One wave of requests at each load. Returns the scheduler of each, which knows its time."""
    truths, rows, lines = {}, [], []
    for place, load in enumerate(loads):
        truth = truths[load] = Scheduler(**scheduler)
        log = truth.log(wave(load, start + 300 * place, prompt, answer))
        lines += log[2:] if lines else [arguments(start - 60, **dict(flags)), *log[2:]]
        seconds = truth.seconds.total()
        rows.append(
            {
                "backend": "sglang",
                "max_concurrency": load,
                "duration": seconds,
                "completed": load,
                "total_input_tokens": load * prompt,
                "total_output_tokens": load * answer,
                "request_throughput": load / seconds,
                "input_throughput": load * prompt / seconds,
                "output_throughput": load * answer / seconds,
                "mean_ttft_ms": 100,
                "mean_tpot_ms": 1000 * seconds / answer,
            }
        )
    write(folder, lines, f"{name}.log")
    write(folder, list(map(json.dumps, rows)), f"{name}.jsonl")
    return truths


@pytest.mark.parametrize("prefill_first", [True, False])
def test_the_diagnosis_reads_the_log_of_the_sweep_that_is_priced(tmp_path, prefill_first):
    """The prefill sweep has the same loads, more of them, and far more tokens."""
    sweep(tmp_path, "a" if prefill_first else "z", (32, 64, 128, 256), 8000, 8, start=5000)
    truth = sweep(tmp_path, "m", (64, 128), 500, 1000)[128]
    audit = audit_of(tmp_path)
    results = audit.results()
    assert results["cost"]["point"].endswith("500in-1000out/c128")
    assert results["load"]["batch"] == approx(128, rel=0.02)
    assert results["load"]["time_shares"]["prefill"] == approx(truth.share("prefill"), abs=0.02)
    (operating,) = audit.tables.loads.filter("operating").to_dicts()
    assert operating["prefill_share"] == results["load"]["time_shares"]["prefill"]


def test_the_settings_are_those_of_the_launch_that_is_priced(tmp_path):
    """The other launch logged more lines."""
    eager = {"disable_cuda_graph": True}
    sweep(tmp_path, "a", (32, 64, 128, 256), 8000, 8, start=5000, flags=eager)
    sweep(tmp_path, "m", (8, 16), 500, 400, flags={"disable_cuda_graph": False})
    audit = audit_of(tmp_path)
    assert audit.results()["cost"]["point"].endswith("500in-400out/c16")
    assert audit.tables.settings.filter(setting="disable_cuda_graph")["value"].item() == "false"


def test_each_load_of_a_sweep_gets_its_own_stretch_of_the_log(tmp_path):
    truths = sweep(tmp_path, "run", (16, 64, 192), 500, 1000)
    audit = audit_of(tmp_path, targets={"concurrency": 64})
    loads, batches = audit.tables.loads, audit.tables.batches
    priced = loads.filter("priced")
    assert priced["batch"].to_list() == approx([16, 64, 192], rel=0.02)
    assert priced["step_ms"].to_list() == approx(
        [1000 * truth.step_s(load) for load, truth in truths.items()], rel=0.02
    )
    assert loads.filter(source="log")["point"].to_list() == priced["point"].to_list()
    assert audit.results()["load"]["batch"] == priced.filter("operating")["batch"].item()
    lines = batches.filter(point=priced["point"][1], phase="decode")
    assert set(lines["running"]) == {64}
    assert lines["decode_s"].sum() == approx(truths[64].seconds["decode_on_graph"], rel=0.05)


def test_batches_has_every_line_and_its_time_adds_up(tmp_path):
    truth = Scheduler()
    log = truth.log(poisson(4, 100))
    write(tmp_path, log, "server.log")
    batches = audit_of(tmp_path).tables.batches
    assert batches.height == len(log) - 2
    assert batches.filter(phase="decode").height == sum("Decode batch" in line for line in log)
    assert f"[{batches['time'][0]} " in log[2]
    parts = batches.select(col("prefill_s") + col("decode_s") + col("unexplained_s")).to_series()
    assert parts.to_list() == approx(batches["busy_s"].to_list())
    assert batches["prefill_s"].sum() == approx(truth.seconds["prefill"], rel=0.1)


def test_a_log_that_is_read_in_pieces_gives_the_same_loads(tmp_path, monkeypatch):
    """As a week's log is, here with two runs, two ranks and a copy of its second half."""
    runs = [poisson(3, 150), wave(48, at=400)]
    lines = [line for n in (0, 1) for line in Scheduler(tags=f" DP{n}").lines(runs[0] + runs[1])]
    log = [arguments(dp_size=2, enable_dp_attention=True), *sorted(lines, key=lambda one: one[:20])]
    paths = [write(tmp_path, log, "server.log"), write(tmp_path, log[len(log) // 2 :], "tail.log")]
    whole = study_of(paths).measured().serving.main
    monkeypatch.setattr(source, "_BLOCK_CHARACTERS", 30_000)
    monkeypatch.setattr(packed, "_FEW_ROWS", 100)
    monkeypatch.setattr(spans, "_PIECE_LINES", 400)
    monkeypatch.setattr(spans, "_OVERLAP_LINES", 100)
    pieced = study_of(paths).measured().serving.main
    assert len(pieced.accounted.parts) > 2 and len(pieced.accounted) == len(lines)
    assert len(pieced.loaded) == len(whole.loaded) == 2
    for one, other in zip(pieced.loaded, whole.loaded, strict=True):
        assert one.whole.output_tokens_per_s == approx(other.whole.output_tokens_per_s, rel=0.01)
        assert one.whole.time_shares == approx(other.whole.time_shares, abs=0.03)


def test_a_log_of_another_load_is_not_used_and_that_is_said(tmp_path):
    sweep(tmp_path, "run", (128,), 500, 1000)
    write(tmp_path, Scheduler().log(wave(8, prompt=500, answer=3000)), "run.log")
    audit = audit_of(tmp_path)
    assert audit.tables.loads.filter("operating")["scheduler_source"].item() == "benchmark"
    assert audit.tables.loads.filter(source="log")["point"].to_list() == [None]
    assert "shows no load like the one that is priced" in audit.step("load").answer().html


def test_a_target_concurrency_that_was_never_measured_is_not_priced_in_silence(tmp_path):
    sweep(tmp_path, "run", (32, 64, 128, 192), 500, 1000)
    audit = audit_of(tmp_path, targets={"concurrency": 100})
    assert audit.results()["cost"]["point"].endswith("c128")
    assert "concurrency of 100 was not measured" in audit.step("cost").answer().html


def test_a_latency_target_chooses_among_a_logs_periods_or_is_named(tmp_path):
    log = Scheduler().log(wave(8) + wave(8, at=300) + wave(200, at=600))
    path, step_ms = write(tmp_path, log), 1000 * Scheduler().step_s(8)

    def loads(limit_ms):
        return study_of([path], targets={"p95_tpot_ms": limit_ms}).measured().loads

    assert loads(None).operating.achieved_concurrency == approx(200, rel=0.1)
    assert loads(1.2 * step_ms).operating.achieved_concurrency == approx(8, rel=0.1)
    assert loads(1).why.endswith("no measured load meets the p95 TPOT target of 1 ms")


def test_a_brief_warm_tail_does_not_outweigh_the_load(tmp_path):
    log = Scheduler().log(poisson(3, 700) + wave(4, at=900, answer=500))
    loads = study_of([write(tmp_path, log)]).measured("baseline").loads
    assert [episode.kind for episode in loads.now.server.episodes] == ["cold", "warm"]
    assert loads.operating.duration_s == approx(700, abs=15)
    assert loads.now.episode.whole.duration_s == loads.operating.duration_s


@pytest.mark.parametrize(("apart_s", "is_load"), [(0.3, True), (30, False)])
def test_small_prefills_in_a_row_are_work_and_those_far_apart_are_health_checks(
    tmp_path, apart_s, is_load
):
    lines = [
        f"{stamp(n * apart_s)}Prefill batch, #new-seq: 1, #new-token: 200, #cached-token: 0, "
        "token usage: 0.01, #running-req: 0, #queue-req: 0"
        for n in range(300)
    ]
    loads = study_of([write(tmp_path, [arguments(), *lines])]).measured("baseline").loads
    assert (loads.operating is not None) == is_load


def test_every_worker_is_kept_and_one_that_printed_nothing_is_idle(tmp_path):
    logs = [Scheduler().log(wave(load), port=port) for port, load in ((1, 64), (2, 8))]
    logs.append([arguments(port=3)])
    paths = [write(tmp_path, log, f"worker-{n}.log") for n, log in enumerate(logs)]
    busy, light, idle = study_of(paths).measured("baseline").loads.at()
    assert (busy.activity.batch, light.activity.batch) == approx((64, 8), rel=0.02)
    assert (
        idle.activity.idle_share == 1 and light.activity.idle_share > busy.activity.idle_share + 0.3
    )


def test_every_rank_is_kept(tmp_path):
    ranks = [(0, 30), (1, 10), (3, 10)]
    lines = [line for n, load in ranks for line in Scheduler(tags=f" DP{n}").lines(wave(load))]
    head = arguments(tp_size=4, dp_size=4, enable_dp_attention=True)
    write(tmp_path, [head, *sorted(lines, key=lambda line: line[:20])])
    batches = audit_of(tmp_path).tables.batches
    assert dict(batches.group_by("rank").agg(col("running").max()).iter_rows()) == dict(ranks)


def test_a_decode_pools_queues_stay_apart_even_under_a_prefill_workload(tmp_path):
    pool = Deployment(tmp_path, disaggregation_mode="decode").start().decode(40, 8, 25)
    queues = "#prealloc-req: 5, #transfer-req: 2, #queue-req"
    write(tmp_path, [line.replace("#queue-req", queues) for line in pool.lines], "decode.log")
    pool.bench(16, 320, 25, lengths=(8000, 32))
    write(tmp_path, [json.dumps(row | {"server_info": None}) for row in pool.rows], "bench.jsonl")
    (row,) = audit_of(tmp_path).tables.loads.filter("operating").to_dicts()
    assert (row["queue"], row["prealloc_queue"], row["transfer_queue"]) == approx((0, 5, 2))


def test_requests_holds_lengths_and_no_text(tmp_path):
    rows = [{"arrival_s": n, "prompt": "secret " * 40, "output_tokens": 7 + n} for n in range(3)]
    write(tmp_path, list(map(json.dumps, rows)), "traffic.jsonl")
    requests = audit_of(tmp_path).tables.requests
    assert requests.select("source", "arrival_s", "output_tokens").rows() == [
        ("production", n, 7 + n) for n in range(3)
    ]
    assert "secret" not in requests.write_csv()
