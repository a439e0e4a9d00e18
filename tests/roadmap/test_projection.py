"""The widgets of notebook 06, without a browser."""

import re
from dataclasses import replace

import pytest

from audit_lib.model.ranges import Range
from audit_lib.present.projection import projection_widget, tiles
from audit_lib.roadmap.study import Study
from tests.roadmap.files import measure
from tests.roadmap.scenarios import H200
from tests.roadmap.test_search import sweep


@pytest.fixture
def controls(tmp_path):
    study = Study(sweep(tmp_path).params(hardware=H200, targets={"concurrency": 64}), measure)
    return projection_widget(study, "baseline").children


def text(controls):
    return " ".join(
        re.sub("<style.*?</style>|<[^>]+>", " ", controls[-1].value, flags=re.S).split()
    )


def type_into(number, value):
    number.children[1].value = value


def test_a_latency_target_picks_a_load_that_meets_it(controls):
    """The p95 TPOT is 20.9, 26.4 and 34.1 ms at concurrency 16, 32 and 64."""
    assert "Concurrency 64" in text(controls)
    type_into(controls[3], "30")
    assert "Concurrency 32" in text(controls)
    assert "TPOT is 26.4 ms" in text(controls)
    assert f"{16e6 / 3600 / 1280:.2f} USD" in text(controls)
    type_into(controls[3], "5")
    assert "The targets are missed" in text(controls)


def test_a_typed_demand_is_not_cut_at_its_comma(controls):
    type_into(controls[4], "20,000")
    needed = int(re.search(r"(\d+) \u2192", text(controls))[1])
    assert 5 <= needed / 8 <= 11, "A replica makes 1,970 tokens/s, and under twice that when fuller"


def test_unticking_every_item_leaves_todays_cost(controls):
    for toggle in controls[-2].children:
        toggle.value = False
    assert text(controls).count(f"{16e6 / 3600 / 1970:.2f} USD") == 2


def test_typed_flags_are_predicted_or_their_fault_is_named(controls):
    controls[5].value = "--max-running-requests 16"
    assert "Modelled" in text(controls)
    controls[5].value = "faster please"
    assert "holds no flag" in text(controls)


def test_flags_that_would_stop_the_server_get_no_saving(controls):
    controls[5].value = "--attn-dp-size 3"
    assert "No prediction SGLang stops" in text(controls)


def test_the_gpus_at_peak_are_the_reports_when_a_change_shrinks_the_server(tmp_path):
    demand = {"peak_output_tokens_per_s": 20_000}
    study = Study(sweep(tmp_path).params(hardware=H200, demand=demand), measure)
    diagnosis = study.diagnosis()
    half = replace(diagnosis.items[0], saving=Range(0.5, 0.6, 0.7), gpus=4, measured_as="half")
    diagnosis = replace(diagnosis, done=(half,), order=(half.id,))
    assert diagnosis.gpus_after % 8 == 4
    assert tiles(diagnosis, [half.id], 2, 20_000)[-1][1].endswith(f" {diagnosis.gpus_after}")
