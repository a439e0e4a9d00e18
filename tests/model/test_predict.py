"""The model against arithmetic. The sweep is synthetic, and obeys Little's law."""

import itertools
from dataclasses import replace

import pytest
from pytest import approx

from audit_lib.model import changes, floor
from audit_lib.model.calibrate import Observation, calibrate
from audit_lib.model.deployment import Deployment, Workers, Workload
from audit_lib.model.families import model_shape
from audit_lib.model.gpus import GPUS
from audit_lib.model.pool import Logged
from audit_lib.model.predict import fits, predict, why_not
from audit_lib.model.releases import infer_release
from audit_lib.model.saving import saving
from audit_lib.model.server import server_of
from audit_lib.model.settings import ServerSettings
from tests.model.builders import DENSE, HYBRID, V3

MTP = (
    "--speculative-algorithm EAGLE --speculative-num-steps 3 "
    "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
)
DP = "--tp-size 8 --dp-size 8 --enable-dp-attention"
SHAPE = model_shape(V3)


def deployed(flags="--tp-size 8", gpu="H200", model=SHAPE, copies=1, **fields):
    settings = ServerSettings.from_command(flags)
    release = infer_release(settings.args, stated="0.5.9")
    return Deployment(Workers(settings, copies), release, model, GPUS.get(gpu), **fields)


def load(concurrency, prompt=1000, answer=1000, **fields):
    return Workload(concurrency, prompt, answer, **fields)


SWEEP = [
    Observation(load(n), n * 1e6 / (ttft + 999 * tpot), tpot, ttft_ms=ttft)
    for n, tpot, ttft in ((4, 11.0, 200), (16, 17.0, 300), (64, 32.0, 500))
]
AT_64 = SWEEP[-1].output_tokens_per_s


@pytest.fixture(scope="module", params=["arithmetic", "measurements alone"])
def measured(request):
    base = deployed() if request.param == "arithmetic" else deployed(gpu=None, model=None)
    return base, calibrate(base, SWEEP)


@pytest.mark.parametrize("seen", SWEEP, ids=lambda seen: str(seen.workload.concurrency))
def test_a_measured_load_is_reproduced(measured, seen):
    got = predict(measured[0], seen.workload, measured[1])
    wanted = seen.output_tokens_per_s, seen.tpot_ms, seen.ttft_ms
    assert (got.output_tokens_per_s, got.tpot_ms, got.ttft_ms) == approx(wanted, rel=1e-6)


def test_two_replicas_at_128_are_two_copies_of_the_measured_64(measured):
    base, calibration = measured
    for twice in (base.edited({}, copies=2), base.edited({"--dp-size": 2})):
        got = predict(twice, load(128), calibration)
        assert (twice.gpus, got.output_tokens_per_s, got.tpot_ms) == approx((16, 2 * AT_64, 32))
        assert saving(base, twice, load(64), calibration, load(128)) == approx((0, 0, 0), abs=1e-9)


def test_a_cap_runs_its_own_batch_and_the_rest_queue(measured):
    base, calibration = measured
    got = predict(base.edited({"--max-running-requests": 16}), load(64), calibration)
    assert (got.batch, got.held_by) == (16, "cap")
    assert got.output_tokens_per_s == approx(SWEEP[1].output_tokens_per_s, rel=0.03)
    # Each request waits while three batches of 17.3 s finish.
    assert got.ttft_ms == approx(3 * 17_283 + 300, rel=0.1)


def test_loads_that_only_queue_do_not_slow_the_first_token_of_a_lighter_one():
    """At the cap of 32 a first token takes 150 ms, although a burst is modelled to take longer."""
    base, served = deployed("--tp-size 8 --max-running-requests 32"), 150 + 999 * 24
    sweep = [
        Observation(load(n, requests=3 * n), 32e6 / served, 24, ttft_ms=150 + wait)
        for n, wait in ((32, 0), (64, 0.83 * served), (128, 2.5 * served), (192, 4.2 * served))
    ]
    calibration = calibrate(base, sweep)
    assert predict(base, load(16, requests=48), calibration).ttft_ms < 150
    assert predict(base, sweep[1].workload, calibration).ttft_ms == approx(sweep[1].ttft_ms)


def test_ranges_widen_with_the_distance_from_what_was_measured(measured):
    def width(workload):
        low, _, high = predict(measured[0], workload, measured[1]).range_of("output_tokens_per_s")
        return high / low

    assert 1 < width(load(64)) < width(load(96)) < width(load(192)) < width(load(192, 300, 300))


def test_cost_is_gpus_times_price_over_throughput(measured):
    got = predict(replace(measured[0], price_per_gpu_hour=2.5), load(64), measured[1])
    assert got.cost_per_million == approx(8 * 2.5 / 3600 / AT_64 * 1e6)


def test_measurements_alone_price_batching_and_say_what_else_they_need():
    base = deployed(gpu=None, model=None)
    calibration = calibrate(base, SWEEP)
    mixed = predict(base.edited({"--enable-mixed-chunk": True}), load(64), calibration)
    assert mixed.output_tokens_per_s >= AT_64 and not mixed.terms_known
    assert "config.json" in why_not(base.edited({"--tp-size": 4}), load(64), calibration)
    assert "Nothing was measured" in why_not(base, load(64))


def test_without_a_config_cache_hits_still_shorten_long_prompts():
    base, workload = deployed(gpu=None, model=None), load(16, 8000, 250)
    seen = Observation(workload, 384, batch=16, prefill_share=0.4, steps=[(16, 25, True, 0.6)])
    saved = saving(base, base, workload, calibrate(base, [seen]), replace(workload, cache_hit=0.5))
    assert saved.expected == approx(0.4 * 0.5, abs=0.04)


@pytest.mark.parametrize("speed", [1 / 3, 1, 2])
def test_more_bandwidth_alone_gains_something_and_at_most_its_own_ratio(speed):
    """The H200 is an H100 with 4,800 GB/s in place of 3,350."""
    before, after = (deployed("--tp-size 16 --nnodes 2", gpu) for gpu in ("H100", "H200"))
    rate = speed * predict(before, load(16)).output_tokens_per_s
    got = predict(after, load(16), calibrate(before, [Observation(load(16), rate)]))
    assert rate < got.output_tokens_per_s < rate * 4800 / 3350
    assert got.range_of("output_tokens_per_s").low < rate


def test_another_generation_of_gpu_does_not_inherit_the_measured_speed():
    other = deployed(gpu="B200")
    slow = [replace(o, output_tokens_per_s=o.output_tokens_per_s / 3, tpot_ms=None) for o in SWEEP]
    got = predict(other, load(64), calibrate(deployed(), slow))
    assert got.output_tokens_per_s == approx(predict(other, load(64)).output_tokens_per_s, rel=0.1)


def test_a_trace_sets_how_a_phase_divides():
    traced = {"communication": 0.5, "experts": 0.3, "dense": 0.1, "attention": 0.1}
    seen = replace(SWEEP[-1], traced={("decode", term): share for term, share in traced.items()})
    base = deployed()
    calibration = calibrate(base, [seen])
    shares = predict(base, load(64), calibration).shares
    decode = sum(share for (phase, _), share in shares.items() if phase == "decode")
    assert {term: shares["decode", term] / decode for term in traced} == approx(traced, abs=0.01)
    halved = replace(base, scales={("decode", "communication"): 0.5})
    assert saving(base, halved, load(64), calibration).expected == approx(decode / 4, abs=0.01)


def test_speculation_without_a_cap_runs_48_requests():
    got = predict(deployed(f"--tp-size 8 {MTP}"), load(128))
    assert (got.batch, got.held_by) == (48, "cap")


def test_a_stated_accept_length_divides_the_steps():
    decoding = f"--tp-size 8 {MTP} --disaggregation-mode decode"
    two, three = (predict(deployed(decoding, accept_length=n), load(8)) for n in (2, 3))
    assert three.output_tokens_per_s / two.output_tokens_per_s == approx(1.5)


def test_the_logged_pool_holds_the_batch_and_fp8_doubles_it():
    base = deployed()
    base = replace(base, main=replace(base.main, logged=Logged(kv_tokens=200_000)))
    workload = load(200, 10_000, 1)
    calibration = calibrate(base, [])
    got = predict(base, workload, calibration)
    assert (got.batch, got.held_by) == (approx(20, rel=0.001), "kv_pool")
    narrow = predict(base.edited({"--kv-cache-dtype": "fp8_e4m3"}), workload, calibration)
    assert narrow.batch == approx(40, rel=0.001)


def test_a_batch_beyond_the_largest_graph_is_slower():
    base = deployed("--tp-size 8 --cuda-graph-max-bs 32")
    inside, beyond = predict(base, load(32)), predict(base, load(33))
    assert inside.on_graph and not beyond.on_graph
    assert beyond.output_tokens_per_s < inside.output_tokens_per_s / 2


def test_weights_that_do_not_fit_give_a_reason_and_no_number():
    # 671 GB of weights, on 8 x 80 GB.
    small = deployed(gpu="H100")
    assert predict(small, load(8)) is None and not fits(small, load(8))
    assert "weights" in why_not(small, load(8))
    assert fits(replace(small, weights="fp4"), load(8))


def test_a_saturated_prefill_pool_sets_the_rate_of_separate_pools():
    front = deployed("--tp-size 8 --disaggregation-mode prefill").main
    base = deployed(f"{DP} --disaggregation-mode decode", copies=2, prefill=front)
    workload = load(512, 16_000, 100)
    one, two = (predict(base.edited({}, role="prefill", copies=n), workload) for n in (1, 2))
    assert one.pool_load["prefill"] == approx(1, abs=0.02)
    assert two.output_tokens_per_s == approx(2 * one.output_tokens_per_s, rel=0.03)


@pytest.mark.parametrize("flags", ["--tp-size 8", DP, f"--tp-size 8 {MTP}", "--tp 8 --pp-size 2"])
@pytest.mark.parametrize("concurrency", [1, 24, 400])
def test_requests_in_flight_are_rate_times_latency(flags, concurrency):
    got = predict(deployed(flags), load(concurrency))
    latency_s = (got.ttft_ms + 999 * got.tpot_ms) / 1e3
    assert got.output_tokens_per_s / 1000 * latency_s == approx(concurrency, rel=0.01)
    assert sum(got.shares.values()) == approx(1)


@pytest.mark.parametrize("gpu", GPUS)
def test_every_gpu_is_slower_than_its_floor_and_gains_from_batching(gpu):
    for deployment in (
        deployed("--tp-size 1", gpu, model_shape(DENSE)),
        deployed("--tp-size 32 --cuda-graph-max-bs 64", gpu),
    ):
        pool = server_of(deployment, deployment.main).pool
        found = [predict(deployment, load(n)) for n in (1, 4, 16)]
        for got in found:
            assert got.step_ms > 1e3 * floor.decode_step(pool, got.batch, 1500).seconds
        for lighter, heavier in itertools.pairwise(found):
            assert lighter.output_tokens_per_s < heavier.output_tokens_per_s
            assert lighter.tpot_ms < heavier.tpot_ms


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        (deployed(), None),
        (deployed("--tp-size 8 --max-running-requests 64"), "batching"),
        (deployed("--tp-size 8 --attention-backend flashinfer"), "kernels"),
        (deployed("--tp-size 16"), "size"),
        (deployed(weights="fp4"), "weights"),
        (deployed(DP), "layout"),
        (deployed(f"{DP} {MTP}"), "speculation"),
        (deployed(gpu="B200"), "gpu"),
    ],
)
def test_a_change_is_known_by_its_least_sure_part(after, kind):
    assert changes.chief(changes.kinds(deployed(), after)) == kind


@pytest.mark.parametrize(
    ("deployment", "prompt", "word"),
    [
        (deployed("--tp-size 32", "A100"), 1000, "A100"),
        (deployed("--tp-size 8 --pp-size 2"), 1000, "pipeline"),
        (deployed("--tp-size 128"), 1000, "128 GPUs"),
        (deployed("--tp-size 1", model=model_shape(DENSE)), 1000, "no experts"),
        (deployed(), 150_000, "131,072"),
    ],
)
def test_a_case_that_was_never_checked_says_so_and_gets_a_wider_range(deployment, prompt, word):
    usual, got = predict(deployed(), load(1)), predict(deployment, load(1, prompt))
    assert usual.outside == () and [word in sentence for sentence in got.outside] == [True]
    ranges = [one.range_of("tpot_ms") for one in (usual, got)]
    assert ranges[0].high / ranges[0].low < ranges[1].high / ranges[1].low


def test_more_tokens_than_any_published_server_streamed_get_a_caution():
    small = deployed("--tp-size 1", "B200", model_shape(DENSE))
    cautions = [" ".join(predict(small, load(n, 10)).outside) for n in (1, 256)]
    assert ["20,000 tokens" in caution for caution in cautions] == [False, True]


def test_a_hybrid_models_state_pool_has_the_logged_size_and_holds_the_batch():
    shape = model_shape(HYBRID)
    # A 27B Qwen logged 0.13 + 6.75 GiB for 47 slots, and SGLang allocates one spare.
    assert 48 * shape.state.bytes / 2**30 == approx(0.13 + 6.75, abs=0.01)
    got = predict(deployed("--max-mamba-cache-size 48", model=shape), load(64))
    assert (got.batch, got.held_by) == (16, "state_pool")


def test_a_queue_at_short_prompts_does_not_rule_out_the_long_ones_that_ran():
    base = deployed(gpu=None, model=None)
    short, long = Observation(load(64, 10, 10), 400, 10), Observation(load(1, 8000), 90, 10)
    calibration = calibrate(base, [short, long])
    for seen in (short, long):
        got = predict(base, seen.workload, calibration)
        assert got.output_tokens_per_s == approx(seen.output_tokens_per_s)


@pytest.mark.parametrize("flags", ["--tp-size 8", "--tp-size 8 --max-total-tokens 500000"])
@pytest.mark.parametrize("separate", [False, True])
def test_a_server_that_ran_did_fit_whatever_the_arithmetic_says(flags, separate):
    front = deployed(f"{flags} --disaggregation-mode prefill").main if separate else None
    base = deployed(flags, "H100", prefill=front)
    assert not fits(base, load(64))
    assert predict(base, load(64), calibrate(base, SWEEP)).output_tokens_per_s == approx(AT_64)


def test_larger_graphs_save_only_on_the_steps_that_ran_outside_them():
    base = deployed("--tp-size 8 --cuda-graph-max-bs 64", gpu=None, model=None)
    # One wave of 100 requests: 500 steps of 300 ms at the full batch, then 1,000 of 100 ms.
    steps = [(10, 100, True, 0.2), (50, 100, True, 0.2), (90, 300, False, 0.6)]
    workload = load(100, 10, 750, requests=100)
    calibration = calibrate(base, [Observation(workload, 75_000 / 250, steps=steps)])
    saved = saving(base, base.edited({"--cuda-graph-max-bs": 128}), workload, calibration)
    assert saved.expected == approx(0.6 * (1 - 100 / 300), abs=0.06)
