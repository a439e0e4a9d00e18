import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audit_lib.evidence import metrics, server_info
from tests.serving.files import read, serving_of


def scrape(requests, at=None, pool=1000, running=0, ranks=2):
    """Each request has 100 tokens in, 25 of them cached, and 10 out. Two TP ranks a DP rank."""
    lines = [f"# SCRAPED_AT {at}"] if at else ["# TYPE sglang:prompt_tokens_total counter"]
    for streaming in ("true", "false"):
        labels = f'{{model_name="m",is_streaming="{streaming}"}}'
        lines += [
            f"sglang:prompt_tokens_total{labels} {50 * requests}",
            f"sglang:generation_tokens_total{labels} {5 * requests}",
            f"sglang:e2e_request_latency_seconds_count{labels} {requests / 2}",
        ]
    lines += [f"sglang:cached_tokens_total {25 * requests}"] if requests else []
    lines += [
        f'sglang:time_to_first_token_seconds_bucket{{le="{bound}"}} {share * requests}'
        for bound, share in (("0.1", 0.25), ("0.2", 0.75), ("+Inf", 1))
    ]
    lines += [
        f"sglang:time_to_first_token_seconds_sum {0.17 * requests}",
        f"sglang:time_to_first_token_seconds_count {requests}",
        "sglang:cache_hit_rate 0.0",
        "sglang:fwd_occupancy NaN",
    ]
    for worker in range(2 * ranks):
        labels = f'{{dp_rank="{worker // 2}",tp_rank="{worker}"}}'
        lines += [
            f"sglang:num_retracted_requests_total{labels} {requests / 100}",
            f"sglang:max_total_num_tokens{labels} {pool}",
            f"sglang:num_running_reqs{labels} {running}",
            f"sglang:token_usage{labels} {0.2 * (1 + worker // 2)}",
        ]
    return lines


def test_the_difference_is_found_whatever_the_order_of_the_files(tmp_path):
    (window,) = serving_of(tmp_path, scrape(300), scrape(100)).scrapes
    assert window.files == ("file-1.txt", "file-0.txt")
    assert (window.requests, window.prompt_tokens, window.output_tokens) == (200, 20_000, 2000)
    assert (window.cache_hit_share, window.retracted_requests, window.schedulers) == (0.25, 4, 2)
    assert (window.ttft.mean, window.ttft.p50) == pytest.approx((170, 150))
    assert window.ttft.p95 is None and window.output_tokens_per_s is None


def test_a_counter_that_did_not_yet_exist_was_zero(tmp_path):
    assert serving_of(tmp_path, scrape(0), scrape(8)).scrapes[0].cached_tokens == 200


def test_two_servers_are_paired_each_with_itself(tmp_path):
    files = [scrape(10), scrape(20, pool=2000), scrape(70, pool=2000), scrape(40)]
    assert [window.requests for window in serving_of(tmp_path, *files).scrapes] == [50, 30]


def test_the_steps_of_a_sweep_are_not_pooled(tmp_path):
    files = [scrape(10), scrape(30), [*scrape(30), "# next step"], scrape(130)]
    assert [window.requests for window in serving_of(tmp_path, *files).scrapes] == [100, 20]


def test_a_restart_gives_no_negative_difference(tmp_path):
    serving = serving_of(tmp_path, scrape(500, at=1000), scrape(20, at=1060))
    assert [(w.requests, w.since_start) for w in serving.scrapes] == [(500, True), (20, True)]
    assert any("restart" in note for note in serving.notes)


def test_a_series_gives_rates_and_the_gauges_under_load(tmp_path):
    samples = [(0, 0), (10, 4), (20, 8), (40, 1)]
    lines = [
        line
        for n, (done, running) in enumerate(samples)
        for line in scrape(done, at=1000 + 10 * n, running=running)
    ]
    (window,) = serving_of(tmp_path, lines).scrapes
    assert window.output_tokens_per_s == pytest.approx(400 / 30)
    assert (window.loaded_scrapes, window.running, window.kv_share) == pytest.approx((2, 12, 0.3))


def test_vllm_counters(tmp_path):
    def vllm(n):
        counters = {"prompt_tokens": 100, "generation_tokens": 9, "prefix_cache_hits": 40}
        counters |= {"spec_decode_num_drafts": 4, "spec_decode_num_accepted_tokens": 5}
        return [
            f'vllm:{name}_total{{engine="{engine}"}} {n * each} {1_700_000_000_000 + 1000 * n}'
            for name, each in counters.items()
            for engine in (0, 1)
        ]

    (window,) = serving_of(tmp_path, vllm(1), vllm(11)).scrapes
    assert (window.engine, window.cache_hit_share, window.accept_length) == ("vllm", 0.4, 2.25)
    assert window.output_tokens_per_s == 18


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"])), st.integers(1, 10**12))
def test_any_label_value_is_read(tmp_path_factory, name, tokens):
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    line = f'sglang:prompt_tokens_total{{model_name="{escaped}"}} {float(tokens):.15e}'
    record, _ = read(metrics, tmp_path_factory.mktemp("scrape"), [line])
    assert record.headline()["prompt_tokens"] == tokens


REPLY = {"model_path": "m", "tp_size": 4, "mem_fraction_static": 0.8, "api_key": "hunter2"}


def test_server_info(tmp_path):
    state = {"last_gen_throughput": 150.0, "effective_max_running_requests_per_dp": 24}
    state |= {"api_key": "hunter2", "memory_usage": {"weight": 70.5, "token_capacity": 9000}}
    reply = REPLY | {"version": "0.5.9", "internal_states": [state, state]}
    info, _ = read(server_info, tmp_path, json.dumps(reply))
    assert (info.kv_pool_tokens, info.max_running_requests) == (9000, 24)
    assert (info.scheduler_output_tokens_per_s, info.ranks[0].weights_gib) == (300, 70.5)
    assert info.settings.version == "0.5.9" and "hunter2" not in repr(info)


def test_a_routers_reply_stands_for_its_decode_server():
    reply = {"prefill": [REPLY], "decode": [REPLY | {"tp_size": 16}]}
    assert server_info.from_reply(reply, "f").settings.tp == 16
