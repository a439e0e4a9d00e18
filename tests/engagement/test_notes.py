"""The consultant's own work and judgement."""

import re

import pandas as pd
import polars as pl
import pytest
import yaml

from audit_lib import AuditError, charts, open_audit
from audit_lib.engagement.own_exhibits import own_exhibits
from tests.engagement.helpers import SWEEP, deployment, results, runs


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_audit(deployment(tmp_path))


def stored(audit):
    return yaml.safe_load((audit.folder.parent / "notes.yaml").read_text())


def test_notes_are_listed_and_removed_by_id_or_text(audit):
    for text in ("One.", "Two.", "One.", "Three."):
        audit.note(text)
    audit.add_item("own", "Own", "Because")
    one = audit.notes["id"][0]
    audit.remove_note(one)
    audit.remove_note("Two.")
    audit.remove_note("own")
    with pytest.raises(AuditError, match="No note has the id"):
        audit.remove_note(one)
    assert audit.notes["text"].to_list() == ["Three."]


def test_notes_keep_format_1_until_they_need_more(audit):
    audit.add_item("own", "Own", "Because")
    assert stored(audit) == {
        "format": 1,
        "notes": [],
        "dismissed": {},
        "moved": {},
        "added": {"own": {"title": "Own", "reason": "Because"}},
    }
    audit.add_item("own", "Own", "Because", saving=("5%", 0.15), flags={"--page-size": 64})
    assert stored(audit)["format"] == 2
    own = audit.results()["judgement"]["added"]["own"]
    assert own["saving"] == pytest.approx({"low": 0.05, "expected": 0.1, "high": 0.15})
    assert own["flags"] == "--page-size 64"
    assert "10% (5% to 15%)" in audit.step("roadmap").answer().html
    (audit.folder.parent / "notes.yaml").write_text("format: 3")
    with pytest.raises(AuditError, match="newer sglang-audit"):
        audit.results()


@pytest.mark.parametrize("saving", [15, "much", (0.3, 0.1), (0.1, 0.2, 0.3, 0.4), float("nan")])
def test_a_saving_that_is_no_share_is_refused(audit, saving):
    with pytest.raises(AuditError, match="saving"):
        audit.add_item("own", "Own", "Because", saving=saving)
    assert audit.notes.is_empty()


def test_own_exhibits_are_kept_and_marked_once_the_evidence_changes(audit, tmp_path):
    rows = pl.DataFrame({"name": ["a", "b"], "share": [0.25, 0.75]})
    assert "25%" in audit.add_exhibit("split", rows, "A first title").html
    indexed = pd.DataFrame({"x": [1.5, None]}, index=["left", "right"])
    assert "left" in audit.add_exhibit("split", indexed, "Left is known", "cost").html
    assert "<img" in audit.add_exhibit("bars", charts.bars(rows, "share", "name"), "B leads").html
    with pytest.raises(AuditError, match="got str"):
        audit.add_exhibit("text", "words", "Words")
    assert audit.notes["text"].to_list() == ["Left is known", "B leads"]

    def reading(audit):
        return own_exhibits(audit._inputs, audit._study.notes)["cost"]["split"].reading

    assert reading(audit) == ""
    assert "earlier" in reading(open_audit(deployment(tmp_path, sweep=SWEEP.replace("500", "6"))))


def test_a_note_after_the_report_goes_into_a_new_run(audit):
    audit.report()
    first = audit.folder
    assert repr(audit.report()) == f"Nothing has changed. The report is {first / 'report.html'}"
    assert audit.folder == first
    audit.note("An afterthought.")
    audit.report()
    assert "An afterthought." in (audit.folder / "report.html").read_text()
    assert results(first)["judgement"]["notes"] == []
    assert open_audit("params/acme.yaml", run_id=first.name).notes.is_empty()


def test_the_latest_report_is_in_the_latest_run(audit, tmp_path):
    later = open_audit("params/acme.yaml", run_id="mistyped")
    later.report()
    later.note("An afterthought.")
    later.report()
    assert later.folder != audit.folder
    assert runs(tmp_path)[-1] == later.folder


def test_a_dismissed_item_leaves_every_open_notebook(tmp_path):
    params = tmp_path / "example.yaml"
    params.write_text("{name: example, synthetic: {bottleneck: admission}}")
    audit, other = (open_audit(params, out_dir=tmp_path / "out") for _ in range(2))
    first = other.results()["roadmap"][0]
    audit.dismiss_item(first["id"], "Tried last month.")
    assert first["id"] not in other.results()["judgement"]["order"]
    assert first["id"] not in list(other.step("roadmap").table("items").get("id", []))
    assert first["title"] not in repr(other.step("roadmap").answer())
    audit.remove_note(first["id"])
    assert other.results()["roadmap"][0] == first


def test_an_own_table_has_headings_that_a_customer_can_read(audit):
    rows = pl.DataFrame({"mean_tpot_ms": [1], "own_ns": [2], "vLLM / us": [3]})
    html = audit.add_exhibit("mine", rows, "Mine").html
    assert re.findall(r">([^<]+)</th>", html) == ["Mean TPOT (ms)", "Own (ns)", "vLLM / us"]


def test_an_own_item_has_its_place_in_the_notebooks_roadmap(tmp_path):
    params = tmp_path / "example.yaml"
    params.write_text("{name: example, synthetic: {bottleneck: admission}}")
    audit = open_audit(params, out_dir=tmp_path / "out")
    step, computed = audit.step("roadmap"), audit.combine()["id"].to_list()
    audit.add_item("night", "Scale down at night", "Traffic halves.", saving=0.15)
    assert list(step.table("items")["id"]) == [*computed, "night"]
    audit.move_item("night", 1, "It needs no restart.")
    assert list(step.table("items")["id"]) == ["night", *computed]
    assert "15%, not counted" in step.show("items").html
    assert "judgement: Scale down at night." in repr(step.answer())
