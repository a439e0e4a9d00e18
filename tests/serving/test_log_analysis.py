"""The log's figures, against a synthetic scheduler that knows the truth."""

import random

import pytest

from tests.serving.files import serving_of
from tests.serving.scheduler import Scheduler, arguments, poisson, stamp, wave

TRAFFIC = {
    "no window free of prefill": ({}, poisson(8, 200)),
    "lines printed before the prefill": ({"old_format": True}, poisson(8, 200)),
    "many tiny prefills": ({"milliseconds": True}, poisson(25, 120, (10, 60), (20, 60))),
    "clockwork arrivals": ({}, [(n / 5, 2000, 200) for n in range(800)]),
    "over the largest graph": ({"largest_graph": 32}, poisson(5, 200)),
    "every step logged": ({"interval": 1}, poisson(4, 40)),
    "sparse traffic": ({}, poisson(0.03, 4000)),
    "a sparse decode pool": ({"decode_only": True}, poisson(0.15, 1000)),
}


@pytest.mark.parametrize("name", TRAFFIC)
def test_time_shares_and_throughput_are_true(tmp_path, name):
    options, requests = TRAFFIC[name]
    truth = Scheduler(**options)
    load = serving_of(tmp_path, truth.log(requests)).main.main.whole
    shares = load.time_shares
    assert sum(shares.values()) == pytest.approx(1)
    assert shares == pytest.approx({phase: truth.share(phase) for phase in shares}, abs=0.04)
    rate = truth.output_tokens / truth.seconds.total()
    assert load.output_tokens_per_s == pytest.approx(rate, rel=0.02)


def test_one_busy_stream_of_short_answers_is_not_called_idle(tmp_path):
    log = Scheduler().log([(n * 0.365, 2000, 19) for n in range(300)])
    serving = serving_of(tmp_path, log)
    assert serving.main.main.whole.idle_share < 0.05
    assert any("cannot assign" in note for note in serving.notes)


def test_lines_that_crowd_into_part_of_a_second_do_not_fill_it(tmp_path):
    truth = Scheduler(interval=1)
    load = serving_of(tmp_path, truth.log(poisson(1, 120, answer=(5, 30)))).main.main.whole
    assert load.decode_share == pytest.approx(truth.share("decode_on_graph"), abs=0.03)


def test_step_times_by_graph_state_leave_out_the_window_that_had_both(tmp_path):
    truth = Scheduler(largest_graph=32)
    requests = wave(24, answer=1020) + wave(40, answer=420)
    steps = serving_of(tmp_path, truth.log(requests)).main.main.whole.steps
    assert [(step.graph, step.batch) for step in steps] == [(True, 24), (False, 64)]
    expected = [1000 * truth.step_s(batch) for batch in (24, 64)]
    assert [step.step_ms for step in steps] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("options", "at_cap", "kv_limited"), [({"cap": 16}, 1, 0), ({"pool": 40_000}, 0, 1), ({}, 0, 0)]
)
def test_the_limit_that_holds_the_queue(tmp_path, options, at_cap, kv_limited):
    load = serving_of(tmp_path, Scheduler(**options).log(poisson(4, 100))).main.main.steady
    assert (load.at_cap_share, load.kv_limited_share) == pytest.approx(
        (at_cap, kv_limited), abs=0.1
    )


def test_probe_cold_and_warm_runs_are_kept_apart(tmp_path):
    probe = wave(1, prompt=6, answer=8)
    server = serving_of(tmp_path, Scheduler().log(probe + wave(32, 60) + wave(32, 160))).main
    assert [(e.number, e.kind) for e in server.episodes] == [
        (0, "warmup"),
        (1, "cold"),
        (2, "warm"),
    ]
    assert server.main.number == 2
    assert server.overall.duration_s == pytest.approx(server.main.whole.duration_s)


def test_a_sweep_is_found_by_its_concurrency(tmp_path):
    requests = wave(8) + wave(16, 100) + wave(64, 200)
    server = serving_of(tmp_path, Scheduler().log(requests)).main
    assert [one.steady.batch for one in server.loaded] == pytest.approx([8, 16, 64], rel=0.02)
    assert server.main is server.loaded[-1]


def test_the_drain_is_left_out_of_steady_figures(tmp_path):
    truth = Scheduler()
    episode = serving_of(tmp_path, truth.log(wave(63) + wave(1, answer=2000))).main.main
    assert episode.drain_s == pytest.approx(1000 * truth.step_s(1), abs=1.5)
    assert episode.steady.batch == pytest.approx(64, abs=1.5)
    assert episode.whole.batch < 48


def test_a_flush_ends_an_episode(tmp_path):
    log = Scheduler().log(wave(8, answer=400) + wave(8, 10, answer=400))
    flush = stamp(9) + "Cache flushed successfully!"
    assert len(serving_of(tmp_path, log).main.episodes) == 1
    assert len(serving_of(tmp_path, [*log, flush]).main.episodes) == 2


def test_a_stall_is_neither_decode_nor_idleness(tmp_path):
    def line(at, rate):
        return (
            f"{stamp(at)}Decode batch, #running-req: 10, #token: 9, token usage: 0.10, "
            f"cuda graph: True, gen throughput (token/s): {rate}, #queue-req: 3"
        )

    lines = [line(at, 400) for at in range(20)] + [line(40, 400 / 21)]
    lines += [line(at, 400) for at in range(41, 60)]
    load = serving_of(tmp_path, lines).main.main.whole
    assert (load.unexplained_share, load.idle_share) == pytest.approx((20 / 60, 0), abs=0.02)


def node_log(node):
    ranks = [Scheduler(tags=f" DP{rank} TP{rank}") for rank in (2 * node, 2 * node + 1)]
    settings = {"tp_size": 4, "dp_size": 4, "enable_dp_attention": True, "nnodes": 2}
    lines = sorted((line for rank in ranks for line in rank.lines(wave(16))), key=lambda s: s[:20])
    return [arguments(node_rank=node, **settings), *lines]


def test_one_node_is_scaled_up_and_two_are_joined(tmp_path):
    one, both = serving_of(tmp_path, node_log(0)), serving_of(tmp_path, node_log(1), node_log(0))
    assert [(s.ranks_logged, s.ranks) for s in one.servers + both.servers] == [(2, 4), (4, 4)]
    for serving in (one, both):
        assert serving.main.main.whole.output_tokens_per_s == pytest.approx(64_000 / 19.2, rel=0.05)
        assert serving.main.main.steady.batch == pytest.approx(16)
    assert any("2 of 4 DP ranks" in note for note in one.notes)


def test_rotated_files_and_excerpts_count_each_line_once(tmp_path):
    log = Scheduler().log(poisson(2, 100))
    whole = serving_of(tmp_path, log).main
    (pieced,) = serving_of(tmp_path, log[150:], log[:150], log[100:200], log[:40]).servers
    assert len(pieced.accounted) == len(whole.accounted)
    assert pieced.main.whole.output_tokens_per_s == whole.main.whole.output_tokens_per_s


def test_replicas_and_pools_are_separate_servers_that_ran_together(tmp_path):
    logs = [Scheduler().log(poisson(2, 60, seed=seed), port=seed) for seed in (1, 2)]
    later = Scheduler(decode_only=True).log(poisson(0.5, 30, start=5000))
    serving = serving_of(tmp_path, *logs, later)
    assert [server.name for server in serving.servers] == ["server 1", "server 2", "decode server"]
    assert [server.name for server in serving.concurrent] == ["server 1", "server 2"]


def test_a_cpu_has_no_graphs_to_leave(tmp_path):
    log = Scheduler(largest_graph=0).log(wave(4), device="cpu")
    shares = serving_of(tmp_path, log).main.main.whole.time_shares
    assert shares["decode_off_graph"] == 0 and shares["decode_other"] > 0.95


def test_the_log_interval_is_inferred_without_the_settings(tmp_path):
    truth = Scheduler(interval=10)
    load = serving_of(tmp_path, list(truth.lines(wave(16, answer=3000)))).main.main.whole
    assert load.step_ms == pytest.approx(1000 * truth.step_s(16), rel=0.02)


@pytest.mark.parametrize("old_format", [False, True])
@pytest.mark.parametrize("milliseconds", [False, True])
@pytest.mark.parametrize("cap", [2, 4])
def test_brief_prefills_in_a_row_are_not_timed_by_a_clock_of_whole_seconds(
    tmp_path, cap, milliseconds, old_format
):
    """Answers are shorter than a window, so every window holds prefills."""
    truth = Scheduler(cap=cap, chunk=100, milliseconds=milliseconds, old_format=old_format)
    load = serving_of(tmp_path, truth.log(wave(60 * cap, prompt=96, answer=32))).main.main.whole
    known = load.prefill_share, load.prefill_share + load.unexplained_share
    assert known[0] - 0.04 <= truth.share("prefill") <= known[1] + 0.04
    assert load.idle_share < 0.04
    if load.step_ms or (cap > 2 and (milliseconds or not old_format)):
        assert load.step_ms == pytest.approx(1000 * truth.step_s(cap), rel=0.05)


def test_a_pair_of_prefill_lines_printed_together_is_not_a_fast_prefill(tmp_path):
    """With overlap scheduling, both lines can appear once the second batch has run."""
    log, now = [arguments()], 0.0
    for _ in range(60):
        for took, running, pending in ((0.8, 0, 8192), (0.005, 4, 0)):
            now += took
            log.append(
                f"{stamp(now)}Prefill batch, #new-seq: 4, #new-token: 8192, #cached-token: 0, "
                f"token usage: 0.01, #running-req: {running}, #queue-req: 0, "
                f"#pending-token: {pending}, input throughput (token/s): {8192 / took:.2f}"
            )
    assert serving_of(tmp_path, log).main.main.whole.idle_share < 0.05


@pytest.mark.parametrize("seed", range(60))
def test_no_share_is_overstated_whatever_the_traffic(tmp_path, seed):
    dice = random.Random(seed)
    prompt, answer = dice.choice([64, 300, 2000]), dice.choice([8, 30, 120, 500])
    truth = Scheduler(
        cap=dice.choice([2, 4, 16, 64, 256]),
        chunk=max(prompt + 1, dice.choice([512, 2048, 8192])),
        prefill_token_s=dice.choice([1e-5, 3e-5, 1e-4]),
        old_format=dice.random() < 0.4,
        milliseconds=dice.random() < 0.2,
    )
    count = min(3000, truth.cap * max(3, 3000 // answer))
    lengths = (prompt // 2, prompt), (answer // 2, answer)
    requests = dice.choice(
        [
            wave(count, prompt=prompt, answer=answer),
            [(0, *(dice.randint(*one) for one in lengths)) for _ in range(count)],
            poisson(dice.choice([1, 3, 8]), 100, *lengths, seed=seed),
        ]
    )
    shares = serving_of(tmp_path, truth.log(requests)).main.overall.time_shares
    del shares["unexplained"]
    assert max(share - truth.share(phase) for phase, share in shares.items()) < 0.08
