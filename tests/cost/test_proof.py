from types import SimpleNamespace

import pytest

from audit_lib.evidence.benchmark import Latency
from audit_lib.measure.compare import compare
from audit_lib.params.scope import Targets
from audit_lib.roadmap.proof import prove
from audit_lib.roadmap.results import Item, Range
from tests.cost.builders import point

WORDS = dict.fromkeys(
    ["title", "action", "evidence", "step", "exhibit", "latency", "risk", "verify"], ""
)
CAP = Item(id="cap", constraint="admission", set_flags={"--max-running-requests": 64}, **WORDS)
BEFORE = {"max_running_requests": 32, "cuda_graph_max_bs": 32, "page_size": 1}
AFTER = BEFORE | {"max_running_requests": 64, "cuda_graph_max_bs": 64}
TIGHT = (0.99, 1.0, 1.01)


def proof(rate, saving=(0.2, 0.3, 0.4), applies=("cap",), targets=None, **after):
    targets = targets or Targets()
    before = point(64, 1000, repeats=TIGHT, args=BEFORE, cache_hit_share=0.0, ttft=Latency(p95=500))
    changed = point(**{"concurrency": 64, "repeats": TIGHT, "args": AFTER} | after, rate=rate)
    (found,) = compare([before], [changed], targets, declared=True)
    return prove(SimpleNamespace(items=[CAP]), applies, found, targets, saving and Range(*saving))


@pytest.mark.parametrize(
    ("rate", "outcome", "words"),
    [
        (1400, "confirmed", "inside the prediction"),
        (3000, "refuted", "better than the prediction"),
        (1100, "refuted", "falls short"),
        (1000, "refuted", "may be noise"),
        (800, "refuted", "rose 25%"),
    ],
)
def test_the_measured_saving_is_held_against_the_predicted_range(rate, outcome, words):
    found = proof(rate)
    assert (found.outcome, found.measured) == (outcome, pytest.approx(1 - 1000 / rate))
    assert words in found.reason


@pytest.mark.parametrize("saving", [(-0.3, 0.1, 0.4), (-0.4, -0.25, -0.1)])
def test_a_loss_is_not_confirmed_by_a_range_that_allows_for_it(saving):
    found = proof(800, saving)
    assert (found.outcome, found.measured) == ("refuted", pytest.approx(1 - 1000 / 800))
    assert "saves nothing" in found.reason


def test_noise_that_hides_the_prediction_is_inconclusive():
    assert proof(1300, repeats=(0.6, 1.0, 1.4)).outcome == "inconclusive"


def test_an_item_without_an_estimate_is_confirmed_by_no_gain():
    assert proof(1100, saving=None).outcome == "inconclusive"
    assert proof(800, saving=None).outcome == "refuted"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"args": AFTER | {"page_size": 64}}, "Other settings changed too (page_size)"),
        ({"args": BEFORE}, "not in effect"),
        ({"cold": True}, "warm-up"),
        ({"cache_hit_share": 0.9}, "cache hits"),
        ({"concurrency": 128}, "also differ in load"),
        ({"applies": ("graphs",)}, "Nothing was predicted for graphs"),
        ({"applies": (), "saving": None}, "names no item"),
    ],
)
def test_a_gain_that_the_item_cannot_claim_is_inconclusive(change, words):
    found = proof(1400, **change)
    assert found.outcome == "inconclusive"
    assert words in found.reason


@pytest.mark.parametrize(
    ("limit", "after", "outcome"),
    [(800, 900, "refuted"), (300, 900, "refuted"), (300, 400, "confirmed")],
)
def test_a_saving_that_breaks_or_worsens_a_target_is_refuted(limit, after, outcome):
    found = proof(1400, targets=Targets(p95_ttft_ms=limit), ttft=Latency(p95=after))
    assert found.outcome == outcome
