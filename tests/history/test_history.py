import random
from dataclasses import replace

import pytest

from audit_lib.model.predict import predict
from audit_lib.present.steps import page_of
from audit_lib.roadmap.today import today_of
from tests.history import fleet
from tests.history.fleet import HARDWARE, HOUR, MONDAY, daily, measured, query_json, scrapes, server
from tests.serving.test_metrics import scrape

FORMS = pytest.mark.parametrize("saved", [query_json, scrapes])
WEEK = {"hours": 168, "step": HOUR}


def doubts(found):
    return " ".join(doubt.text for doubt in found.loads.doubts)


def replicas(count, **each):
    return {k: v for n in range(count) for k, v in server(labels={"pod": f"p{n}"}, **each).items()}


def test_the_cost_is_of_all_hours_and_the_diagnosis_of_the_busiest(tmp_path):
    study = fleet.study(tmp_path, query_json(server()))
    found = study.measured("baseline")
    point, worker = found.loads.operating, found.loads.now
    assert (point.output_tokens_per_s, point.sustained()) == pytest.approx((1000, 1600))
    assert (point.mean_input_tokens, point.mean_output_tokens) == pytest.approx((2000, 500))
    assert worker.activity.batch == pytest.approx(16 / (1 - 0.32))
    assert point.ttft.p95 == pytest.approx(400 + 600 * 0.2 / 0.25)
    assert "2026-03-02 14:00 UTC" in point.notes[0] or "2026-03-03 14:00 UTC" in point.notes[0]
    assert study.diagnosis("baseline").verdict.constraint == "underload"


def test_lighter_hours_calibrate_the_step_curve(tmp_path):
    def demand(hour):
        return 2 * daily(hour)

    today = today_of(measured(tmp_path, query_json(server(demand))))
    for running in (15, 30, 60):
        load = replace(today.workload, concurrency=running)
        predicted = predict(today.deployment, load, today.calibration).output_tokens_per_s
        assert predicted == pytest.approx(running / (0.010 + 0.0002 * running), 0.05)


@FORMS
def test_tokens_are_counted_across_restarts(tmp_path, saved):
    found = measured(tmp_path, saved(server(restarts=(10.5, 30.25))))
    assert found.demand.hourly_output_tokens_per_s == pytest.approx(list(map(daily, range(48))))
    assert found.history.events.select("kind", "server").n_unique() == 1
    assert found.history.events["time"].dt.hour().to_list() == [10, 6]
    assert "2 restarts" in found.history.notes[0]


@FORMS
@pytest.mark.parametrize("restarts", [(), (30,)])
def test_a_gap_is_neither_idle_nor_a_peak(tmp_path, saved, restarts):
    found = measured(tmp_path, saved(server(unseen=lambda hour: 24 < hour < 36, restarts=restarts)))
    seen = [daily(hour) for hour in range(48) if not 24 <= hour < 36]
    assert found.demand.hourly_output_tokens_per_s == pytest.approx(seen)
    assert found.history.events.filter(kind="gap")["seconds"].to_list() == [12 * HOUR]
    assert "no samples for 25%" in doubts(found)


def test_a_replica_that_was_not_scraped_for_a_while_still_made_its_tokens(tmp_path):
    missed = server(labels={"pod": "b"}, unseen=lambda hour: 20 < hour < 23)
    found = measured(tmp_path, query_json(server(labels={"pod": "a"}) | missed))
    assert found.demand.mean == pytest.approx(2000)
    assert found.history.events.select("kind", "server", "seconds").rows() == [
        ("unseen", "b", 10800)
    ]


def test_a_summed_counter_that_dips_gives_no_false_peak(tmp_path):
    parts = server(), server(restarts=(40,), unseen=lambda hour: hour == 20)
    key = ("sglang:generation_tokens_total", ())
    summed = {time: value + parts[1][key].get(time, 0) for time, value in parts[0][key].items()}
    demand = measured(tmp_path, query_json({key: summed})).demand
    assert (demand.peak, demand.mean) == pytest.approx((3200, 2000))


def test_tp_ranks_count_once_and_dp_ranks_add_up(tmp_path):
    found = measured(tmp_path, query_json(server(tp=4, dp=2)))
    assert found.history.busiest.running == pytest.approx(16 / 0.68)
    assert (found.loads.now.limits.schedulers, found.loads.now.activity.batch) == (
        2,
        pytest.approx(8 / 0.68),
    )


@pytest.mark.parametrize(
    ("count", "told", "rate", "copies", "doubt"),
    [
        (8, {"launch": "--tp-size 8"}, 1000, 3, ""),
        (24, {"launch": "--tp-size 8"}, 3000, 1, ""),
        (8, {"tp": 8}, 1000, 3, ""),
        (2, {}, 1000, 3, ""),
        (24, {}, 3000, 1, "3 times as much"),
        (16, {"tp": 8}, 3000, 1, "more than the 16"),
    ],
)
def test_the_gpu_count_is_one_replicas_or_all(tmp_path, count, told, rate, copies, doubt):
    series = query_json(replicas(3, hours=24, step=HOUR, tp=told.get("tp", 1)))
    found = measured(
        tmp_path, series, hardware=HARDWARE | {"count": count}, launch=told.get("launch")
    )
    point = found.loads.operating
    assert (point.gpus, point.output_tokens_per_s) == (count, pytest.approx(rate))
    assert (found.demand.mean, found.demand.replicas) == (pytest.approx(3000), copies)
    assert found.loads.now.activity.batch == pytest.approx(16 / 0.68)
    assert doubt in doubts(found) and bool(doubt) == bool(doubts(found))


def test_replicas_that_come_and_go_are_paid_for_while_they_are_up(tmp_path):
    extra = server(lambda _: 400, labels={"pod": "b"}, unseen=lambda hour: not 12 <= hour <= 24)
    series = server(lambda _: 1000, labels={"pod": "a"}) | extra
    found = measured(tmp_path, query_json(series), launch="--tp-size 8")
    assert found.loads.operating.output_tokens_per_s == pytest.approx((48_000 + 12 * 400) / 60)
    assert found.history.events["kind"].to_list() == ["start", "stop"]


@pytest.mark.parametrize("together", [False, True])
def test_unnamed_servers_are_told_apart_by_their_counters(tmp_path, together):
    one, other = (fleet.pages(server(lambda h, x=x: x * daily(h))) for x in (1, 0.5))
    marked = [[[f"# SCRAPED_AT {t}", *lines] for t, lines in each.items()] for each in (one, other)]
    in_turn = [[line for a, b in zip(*marked, strict=True) for line in (*a, *b[1:])]]
    apart = [[line for page in each for line in page] for each in marked]
    found = measured(tmp_path, *(in_turn if together else apart))
    assert (found.history.size.servers, found.demand.mean) == (2, pytest.approx(1500))
    assert "uneven" in found.history.notes[-1]


def test_two_exports_that_differ_are_two_servers_and_say_so(tmp_path):
    files = [query_json(server(lambda h, x=x: x * daily(h))) for x in (1, 0.9)]
    found = measured(tmp_path, *files)
    assert found.demand.mean == pytest.approx(1900) and "added up as two servers" in doubts(found)


def test_one_server_exported_at_two_steps_is_counted_once(tmp_path):
    fine = {key: dict(list(at.items())[:20]) for key, at in server().items()}
    coarse = {key: dict(list(at.items())[::4]) for key, at in server().items()}
    found = measured(tmp_path, query_json(fine), query_json(coarse))
    assert found.demand.mean == pytest.approx(1000) and not doubts(found)


def test_both_pd_pools_count_each_request_but_it_is_priced_once(tmp_path):
    prefill = server(labels={"pod": "p", "engine_type": "prefill"})
    decode = server(labels={"pod": "d", "engine_type": "decode"})
    point = measured(tmp_path, query_json(prefill | decode)).loads.operating
    assert (point.output_tokens_per_s, point.input_tokens_per_s) == pytest.approx((1000, 4000))
    assert point.achieved_concurrency == pytest.approx(16 / 0.68)


@pytest.mark.parametrize(("launch", "mean"), [(None, 2000), ("--model-path org/small", 1000)])
def test_one_model_of_several_is_read(tmp_path, launch, mean):
    large = server(lambda hour: 2 * daily(hour), labels={"pod": "a", "model_name": "org/large"})
    small = server(labels={"pod": "b", "model_name": "org/small"})
    found = measured(tmp_path, query_json(large | small), launch=launch)
    assert found.demand.mean == pytest.approx(mean)
    assert ("org/small" in doubts(found)) == (launch is None)


@pytest.mark.parametrize(
    ("limit", "column", "constraint"),
    [({"cap": 16}, "at_cap", "admission"), ({"pool": 40_000}, "pool_full", "kv_memory")],
)
def test_the_hours_in_which_a_limit_held_requests_back(tmp_path, limit, column, constraint):
    study = fleet.study(tmp_path, query_json(server(**limit)))
    hours = study.measured("baseline").history.periods
    waiting = [0.010 * daily(h) / (1 - 0.0002 * daily(h)) >= 16 * 1.1 for h in range(48)]
    assert hours[column].to_list() == pytest.approx(list(map(float, waiting)))
    assert hours["queued"].sum() == 0
    assert study.diagnosis("baseline").verdict.constraint == constraint


def test_a_sum_over_dp_ranks_is_not_held_against_one_ranks_cap(tmp_path):
    cells = {"Output tokens/s": daily, "Running requests": lambda _: 80, "Queued": lambda _: 20}
    launch = "--tp-size 8 --dp-size 8 --enable-dp-attention --max-running-requests 512"
    activity = measured(tmp_path, fleet.panel(cells), launch=launch).loads.now.activity
    assert (activity.batch, activity.queue, activity.at_cap_share) == (10, 2.5, 0)


def test_a_servers_second_node_is_no_replica(tmp_path):
    nodes = {}
    for (name, labels), values in server(dp=2).items():
        nodes[name, (*labels, ("pod", f"node-{dict(labels).get('dp_rank', 0)}"))] = values
    found = measured(tmp_path, query_json(nodes))
    assert (found.history.size.servers, found.loads.now.limits.schedulers) == (1, 2)


def test_queues_away_from_the_peak_are_not_passed_over(tmp_path):
    cells = {
        "Output tokens/s": daily,
        "Running": lambda _: 20,
        "Queued": lambda h: 30 * (h % 24 == 3),
    }
    assert "most of all from 2026-03-0" in doubts(measured(tmp_path, fleet.panel(cells)))


def test_a_queue_in_the_prefill_pool_is_not_too_little_traffic(tmp_path):
    cells = {"Output tokens/s": daily, "Running (decode)": lambda _: 6}
    cells |= {"Queued (decode)": lambda _: 0, "Queued (prefill)": lambda _: 40}
    study = fleet.study(tmp_path, fleet.panel(cells))
    assert study.measured("baseline").history.periods["prefill_queued"].mean() == 1
    assert study.diagnosis("baseline").verdict.constraint == "prefill"


def test_counters_that_keep_falling_are_not_priced(tmp_path):
    rates = {MONDAY + hour * HOUR: daily(hour) for hour in range(48)}
    series = {
        (f"sglang:{name}", ()): rates for name in ("generation_tokens_total", "num_running_reqs")
    }
    found = measured(tmp_path, query_json(series))
    assert found.loads.operating is None and "not priced" in doubts(found)


def test_every_exhibit_is_drawn_and_says_what_the_history_holds(tmp_path):
    series = replicas(2, cap=16, restarts=(10,), step=HOUR)
    page = page_of("load", fleet.study(tmp_path, query_json(series), launch="--tp-size 8"))
    shown = {name: make() for name, make in page.exhibits.items() if name.startswith("history")}
    titles = " | ".join(exhibit.title for exhibit in shown.values())
    peak = 2 * 16 / (0.010 + 0.0002 * 16)
    for said in (f"peaks at {peak:,.0f}", "20.00 USD", "batch cap", "880 ms", "2 restarts"):
        assert said in titles
    assert all("<svg" in one.spec.svg() for one in shown.values() if hasattr(one, "spec"))
    assert page.results["load"]["history"]["peak_output_tokens_per_s"] == pytest.approx(peak)


def noisy(shape, seed=1):
    draw = random.Random(seed)
    factors = [draw.lognormvariate(0, 0.08) for _ in range(24 * 28 + 1)]
    return lambda hour: shape(hour) * factors[hour]


def test_a_slower_server_is_dated_and_priced_from_then_on(tmp_path):
    slowed = noisy(lambda hour: 1.4 if hour >= 82 else 1, seed=2)
    series = server(noisy(daily), slowed=slowed, restarts=(83,), **WEEK)
    found = measured(tmp_path, query_json(series))
    shift = found.history.shift
    assert (shift.what, shift.start_s) == ("speed", MONDAY + 82 * HOUR)
    assert shift.ratio == pytest.approx(1.4, 0.05)
    assert "On 2026-03-05 10:00 UTC" in doubts(found) and "restarted" in doubts(found)
    assert found.loads.operating.duration_s == (168 - 82) * HOUR


def test_a_replica_that_was_added_is_a_step_in_cost(tmp_path):
    def share(hour):
        return daily(hour) / (2 if hour >= 120 else 1)

    second = server(noisy(share), labels={"pod": "b"}, unseen=lambda hour: hour < 120, **WEEK)
    series = server(noisy(share), labels={"pod": "a"}, **WEEK) | second
    found = measured(tmp_path, query_json(series), launch="--tp-size 8")
    shift = found.history.shift
    assert (shift.what, shift.start_s) == ("cost", MONDAY + 120 * HOUR)
    assert shift.ratio == pytest.approx(2, 0.05) and "servers went from 1 to 2" in doubts(found)


@pytest.mark.parametrize("hours", [168, 24 * 28])
@pytest.mark.parametrize(
    "shape",
    [
        daily,
        lambda hour: daily(hour) * (0.5 if hour // 24 % 7 >= 5 else 1),
        lambda hour: daily(hour) * (1 + hour / 1000),
        lambda hour: daily(hour) * (1.8 if 60 <= hour < 66 else 1),
    ],
    ids=["steady", "weekends", "growth", "a burst"],
)
def test_ordinary_traffic_has_no_step(tmp_path, shape, hours):
    series = server(noisy(shape), hours=hours, step=HOUR)
    assert measured(tmp_path, query_json(series)).history.shift is None


def test_some_hours_are_priced_but_supply_no_demand(tmp_path):
    found = measured(tmp_path, query_json(server(lambda _: 900, hours=2, step=60)))
    assert found.loads.operating.output_tokens_per_s == pytest.approx(900)
    assert found.demand is None and len(found.history.periods) == 24


def test_the_params_demand_wins(tmp_path):
    found = measured(tmp_path, query_json(server()), demand={"peak_output_tokens_per_s": 5})
    assert found.demand.peak == 5


def test_beside_a_benchmark_it_supplies_the_demand_only(tmp_path):
    found = measured(tmp_path, scrapes(server()), ["concurrency,output tokens/s", "64,2800"])
    assert (found.loads.operating.output_tokens_per_s, found.loads.now.scrape) == (2800, None)
    assert found.demand.peak == pytest.approx(1600)


def test_two_untimed_scrapes_say_so_and_take_a_duration(tmp_path):
    (point,) = measured(tmp_path, scrape(100), scrape(700)).points
    assert point.output_tokens_per_s is None and "scrape_interval_s" in point.notes[0]
    point = measured(tmp_path, scrape(100), scrape(700), scrape_interval_s=60).loads.operating
    assert (point.output_tokens_per_s, point.notes) == (100, ())


def test_the_lives_of_one_server_are_not_added_as_if_replicas(tmp_path):
    done = [1000, 1060, 1120, 0, 60, 120]
    lines = [line for n, count in enumerate(done) for line in scrape(count, at=1000 + 60 * n)]
    assert measured(tmp_path, lines).loads.operating.output_tokens_per_s == 10
