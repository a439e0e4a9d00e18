"""The figures of page one agree with each other, and with arithmetic."""

import json

import pytest

from audit_lib import open_audit
from audit_lib.params.cost import Demand
from audit_lib.present.report.items import card, entries
from audit_lib.roadmap.levers.case import worded
from audit_lib.roadmap.plans.describe import flat_row
from audit_lib.roadmap.pricing import Budget, fleet_after, priced
from audit_lib.roadmap.results import Item, Range
from audit_lib.roadmap.wording import flag_text

V4 = "models/deepseek-v4-flash-fp8.json"


def item(constraint="kernel", share=0.5, **fields):
    words = vars(worded("measured_change", name="x"))
    return Item(**words | {"constraint": constraint, "saving": Range(share, share, share)} | fields)


def budget(peak, replicas, carries=None):
    """Replicas of 8 GPUs, which make 1,000 tokens a second for 100 a month."""
    demand = Demand.model_validate({"peak_output_tokens_per_s": peak, "replicas": replicas})
    return Budget(1000, 100, demand, 8, carries)


def cash(budget, *items):
    moneys = [one.money for one in priced(1, budget, items)]
    return [money.per_month.expected if money.kind == "cash" else 0 for money in moneys]


def test_spare_replicas_go_with_the_item_that_says_to_run_fewer():
    light = budget(20_000, 8, carries=4000)
    assert cash(light, item("underload")) == [300]
    assert cash(light, item("kernel")) == [0]
    assert fleet_after(light, [item("kernel")], Range(0.5, 0.5, 0.5)).expected == 5


def test_smaller_servers_are_counted_in_their_own_size():
    """Half the GPUs at half the cost a token keep the rate, so three small servers are needed."""
    smaller, today = item(gpus=4), budget(3000, 3)
    assert fleet_after(today, [smaller], smaller.saving) == (1.5, 1.5, 1.5)
    assert cash(today, smaller) == [150]


def test_gpus_that_one_item_adds_back_are_not_freed_again_by_the_next():
    items = item(share=0.1, gpus=6), item(share=0.1, gpus=4)
    assert cash(budget(20_000, 5, carries=4000), *items) == [0, 0]


def test_a_variable_in_an_items_flags_is_left_for_the_shell_to_expand():
    flags = {"--speculative-draft-model-path": "$DRAFT_MODEL_PATH"}
    assert flag_text(item(set_flags=flags)).endswith(' "$DRAFT_MODEL_PATH"')


@pytest.fixture
def results(corpus, tmp_path):
    def of(*patterns, config, **keys):
        params = {"name": "case", "evidence": [str(corpus / one) for one in patterns]}
        params["model"] = {"config": str(corpus / config)}
        (tmp_path / "params.yaml").write_text(json.dumps(params | keys))
        return open_audit(tmp_path / "params.yaml", out_dir=tmp_path).results()

    return of


@pytest.mark.corpus
def test_a_fleet_carries_the_rate_of_the_customers_mix_not_of_the_decode_sweep(results):
    found = results(
        "bench/v4flash-h100x16-deepep-*",
        config=V4,
        hardware={"gpu": "H100", "count": 16, "price_per_gpu_hour": 2},
        workload={"input_tokens": 4000, "output_tokens": 600},
        demand={"peak_output_tokens_per_s": 20_000, "replicas": 3},
    )
    rate = 16 * 2 / 3600 * 1e6 / found["mix"]["cost_per_million_output_tokens"]
    assert found["today"]["output_tokens_per_s"] == pytest.approx(3 * rate, rel=0.1)
    after, planned = found["judgement"]["gpus_after"], found["plans"][0]["gpus"]
    assert after < planned
    assert f" {after} may do" in found["verdict"]["buying"]
    assert f"needs {planned}, so rely on a lower figure only once" in found["verdict"]["buying"]
    assert any("varied length" in caution for caution in found["cautions"])


@pytest.mark.corpus
@pytest.mark.parametrize(("replicas", "spare"), [(4, "46,700 USD"), (3, "23,400 USD"), (2, None)])
def test_page_one_accounts_for_gpus_that_are_already_spare(corpus, tmp_path, replicas, spare):
    """Two replicas carry the peak. Each further one is 16 GPUs at 2 USD for 730 hours."""
    params = {
        "name": "case",
        "evidence": [
            str(corpus / kind / "v4flash-h100x16-a2anone-*") for kind in ("bench", "logs")
        ],
        "model": {"config": str(corpus / V4)},
        "hardware": {"gpu": "H100", "count": 16, "price_per_gpu_hour": 2},
        "demand": {"peak_output_tokens_per_s": 20_000, "replicas": replicas},
    }
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    audit = open_audit(tmp_path / "params.yaml", out_dir=tmp_path)
    audit.report()
    page = (audit.folder / "report.html").read_text()
    assert f"save another {spare} a month" in page if spare else "save another" not in page


@pytest.mark.corpus
def test_an_items_words_say_what_its_flags_and_workers_come_to(results):
    first, ratio = results("logs/r1-npu-pd-*", config="models/deepseek-r1.json")["roadmap"]
    assert "2 decode workers" in ratio["action"]
    assert "takes 32 more GPUs" in ratio["action"]
    each = first["set_flags"]["--max-running-requests"] // 16
    assert first["action"].startswith(f"Let {each} requests on each rank")
    assert first["saving"]["expected"] < 1 - 2 / each
    assert first["inputs"]["batch growth"] == pytest.approx(each / first["inputs"]["batch"], 0.05)


@pytest.mark.corpus
def test_a_change_that_one_pool_should_make_is_refused_only_for_the_other(results):
    found = results(
        "logs/minimax-gb300-pd-tp2ep2-*",
        config="models/minimax-m2.5-nvfp4.json",
        hardware={"gpu": "GB300", "count": 4},
        demand={"peak_output_tokens_per_s": 20_000, "replicas": 8},
    )
    assert "layout" in [one["id"] for one in found["roadmap"]]
    refused = [one["change"] for one in found["verdict"]["wont_help"]]
    assert "Another number of GPUs for each server" not in refused


@pytest.mark.corpus
def test_scrapes_around_a_test_ask_for_their_interval_and_then_give_its_load(results):
    scrapes, config = "metrics/minimax-gb300-tp4ep4-*.prom", "models/minimax-m2.5-nvfp4.json"
    stated = {"config": config, "launch": "--tp 4", "hardware": {"gpu": "GB300", "count": 4}}
    assert any("scrape_interval_s" in one for one in results(scrapes, **stated)["cautions"])
    first = results(scrapes, scrape_interval_s=900, **stated)["roadmap"][0]
    # 1,956,571 tokens in 900 s, each 17.6 ms after the last.
    assert first["inputs"]["batch today"] == pytest.approx(1_956_571 / 900 * 0.0176, rel=0.1)


@pytest.fixture(scope="module")
def capped(corpus, tmp_path_factory):
    """One server of 16 H100, measured up to its cap of 512 requests, under a far higher demand."""
    folder = tmp_path_factory.mktemp("capped")
    params = {
        "name": "case",
        "evidence": [str(corpus / one / "v4flash-h100x16-a2anone-*") for one in ("bench", "logs")],
        "model": {"config": str(corpus / "models/deepseek-v4-flash.json")},
        "hardware": {"gpu": "H100", "count": 16, "price_per_gpu_hour": 2},
        "demand": {"peak_output_tokens_per_s": 40_000},
    }
    (folder / "params.yaml").write_text(json.dumps(params))
    return open_audit(folder / "params.yaml", out_dir=folder)


@pytest.mark.corpus
@pytest.mark.parametrize("count", [8, 24])
def test_a_count_that_fits_no_servers_says_what_would_be_predicted(capped, count):
    said = repr(capped.what_if({"hardware.count": count}))
    assert all(part in said for part in ("takes 16 GPUs", "`launch`", "a multiple of 16"))


@pytest.mark.corpus
def test_a_what_ifs_cost_answer_gives_its_prediction_and_no_unmeasured_limit(capped):
    launch = "--tp-size 8 --dp-size 8 --ep-size 8 --enable-dp-attention"
    smaller = capped.what_if({"hardware.count": 8, "launch": launch})
    assert "on 8 GPUs" in repr(smaller)
    for variant in smaller.variants:
        said = smaller.step("cost", variant).answer().html
        assert "We predict" in said
        assert "not yet known" not in said


@pytest.mark.corpus
def test_a_command_block_has_the_flags_for_making_the_changes_in_order(capped):
    """Eight ranks run 512 / 8 requests each today, and 1,024 / 8 once the cap is raised.

    Graphs for 64 would therefore undo the first change.
    """
    study = capped._study
    cap, fewer, *_, alternative = entries(study.judged, study.notes, "USD")
    assert (cap.add, fewer.id) == ("--max-running-requests 1024", "fewer_gpus")
    assert "--tp-size 8" in fewer.add
    assert "cuda-graph" not in fewer.add + fewer.action + fewer.facts["rollback"]
    assert "--cuda-graph-max-bs-decode 64" in fewer.facts["alone"]
    assert "Once the changes above are made, add" in str(card(fewer, ()))
    assert "by itself, without those above" in str(card(alternative, ()))
    assert "Once the changes above" not in str(card(cap, ()))


@pytest.mark.corpus
def test_todays_latencies_are_the_measured_ones_wherever_its_measured_rate_stands(capped):
    """The benchmark at concurrency 512 has a p95 TPOT of 38 ms and a p95 TTFT of 6,588 ms."""
    today, kept = capped.results()["today"], flat_row(capped._study.plans().kept)
    for row in (today, kept):
        assert (row["p95_tpot_ms"], row["p95_ttft_ms"]) == pytest.approx((38, 6588), abs=0.5)
    assert today["pools"][0]["p95_tpot_ms"] == today["p95_tpot_ms"]
    assert "vary in length and arrive evenly" in capped.step("scope").answer().html
