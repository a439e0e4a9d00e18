"""The object that notebooks open."""

import json

import pytest

import audit_lib
from audit_lib import AuditError, open_audit, pick_audit
from audit_lib.files import write_whole
from audit_lib.present.steps import STEPS
from tests.engagement.helpers import SWEEP, deployment, results


@pytest.fixture(autouse=True)
def _in_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cost(audit):
    return audit._page("cost", "baseline").results["cost"]["cost_per_million_output_tokens"]


def test_the_public_names():
    assert set(audit_lib.__all__) == {
        *("Audit", "AuditError", "Step", "Tables", "__version__"),
        *("charts", "open_audit", "pick_audit"),
    }
    assert all(getattr(audit_lib, name) for name in audit_lib.__all__)


def test_notebooks_join_one_run_until_its_inputs_change_or_it_finishes(tmp_path):
    params = deployment(tmp_path)
    first = open_audit(params)
    assert open_audit(params).folder == first.folder
    deployment(tmp_path, sweep=SWEEP.replace("1000", "1250"))
    second = open_audit(params)
    assert second.folder != first.folder
    with pytest.raises(AuditError, match="changed since"):
        open_audit(params, run_id=first.folder.name)
    second.report()
    assert open_audit(params).folder not in (first.folder, second.folder)


def test_a_finished_run_opens_as_it_was_and_is_never_overwritten(tmp_path):
    params = deployment(tmp_path)
    audit = open_audit(params)
    audit.report()
    before = {path.name: path.read_bytes() for path in audit.folder.iterdir()}
    deployment(tmp_path, hardware={"count": 8, "price_per_gpu_hour": 9})
    again = open_audit(params, run_id=audit.folder.name)
    assert cost(again) == pytest.approx(4)
    assert "finished" in repr(again.report())
    assert {path.name: path.read_bytes() for path in audit.folder.iterdir()} == before
    deployment(tmp_path, sweep=SWEEP.replace("1000", "1250"))
    with pytest.raises(AuditError, match="has since changed"):
        open_audit(params, run_id=audit.folder.name)


def test_a_moved_workspace_still_opens_its_runs(tmp_path):
    (tmp_path / "old").mkdir()
    audit = open_audit(deployment(tmp_path / "old"), out_dir="old/reports")
    audit.report()
    (tmp_path / "old").rename(tmp_path / "new")
    moved = open_audit("new/params/acme.yaml", out_dir="new/reports", run_id=audit.folder.name)
    assert cost(moved) == pytest.approx(4)


def test_a_report_is_not_written_for_evidence_that_changed_under_it(tmp_path):
    audit = open_audit(deployment(tmp_path))
    deployment(tmp_path, sweep=SWEEP.replace("1000", "1250"))
    with pytest.raises(AuditError, match="changed"):
        audit.report()


@pytest.mark.parametrize(
    ("baseline", "change"),
    [
        ("../evidence/acme", "after/*.csv"),
        ("../evidence/**/*.csv", "after"),
        ("..", "after/sweep.csv"),
    ],
)
def test_a_change_kept_inside_the_baselines_folder_is_no_part_of_it(tmp_path, baseline, change):
    changes = [{"name": "after", "evidence": f"../evidence/acme/{change}"}]
    params = deployment(tmp_path, evidence=baseline, changes=changes)
    write_whole(tmp_path / "evidence/acme/after/sweep.csv", SWEEP.replace("1000", "2000"))
    write_whole(tmp_path / "reports/other/captures/sweep.csv", SWEEP.replace("1000", "4000"))
    audit = open_audit(params)
    assert [len(audit._study.measured(name).evidence.files) for name in audit.variants] == [1, 1]
    assert cost(audit) == pytest.approx(4)


def test_a_what_if_changes_the_answer_and_saves_nothing(tmp_path):
    audit = open_audit(deployment(tmp_path))
    doubled = audit.what_if({"hardware.price_per_gpu_hour": 3.6})
    assert (cost(audit), cost(doubled)) == pytest.approx((4, 8))
    with pytest.raises(AuditError, match="no run"):
        doubled.report()
    with pytest.raises(AuditError, match="Did you mean count"):
        audit.what_if({"hardware.cont": 1})


def test_a_step_without_evidence_gives_the_command_and_no_figures(tmp_path):
    audit = open_audit(deployment(tmp_path))
    for name in ("timeline", "kernels", "experts"):
        step = audit.step(name)
        assert "no evidence" in repr(step.gather())
        assert any(tool in repr(step.gather()) for tool in ("curl", "ncu"))
        assert all(step.table(exhibit).empty for exhibit in step.exhibits)
    assert not audit.synthetic


def test_every_step_works_on_no_usable_evidence(tmp_path):
    audit = open_audit(deployment(tmp_path, sweep=""))
    assert all(repr(audit.step(name).answer()) for name in STEPS)
    audit.report()
    found = results(audit.folder)
    assert (found["verdict"]["constraint"], found["points"]) == ("unknown", [])
    assert "The file is empty" in (audit.folder / "report.html").read_text()


def test_wrong_names_are_explained(tmp_path):
    audit = open_audit(deployment(tmp_path))
    with pytest.raises(AuditError, match="Choose from scope"):
        audit.step("costs")
    with pytest.raises(AuditError, match="Did you mean 'ledger'"):
        audit.step("cost").show("leger")
    with pytest.raises(AuditError, match="cannot name a run"):
        open_audit("params/acme.yaml", run_id="../x")


def test_a_later_format_is_refused_by_name(tmp_path):
    params = deployment(tmp_path)
    folder = open_audit(params).folder
    (folder / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(AuditError, match="newer sglang-audit"):
        open_audit(params, run_id=folder.name)


def test_the_picker_opens_the_chosen_deployment_and_run(tmp_path):
    deployment(tmp_path)
    finished = open_audit(deployment(tmp_path, "zeta"))
    finished.report()
    picker = pick_audit()
    assert picker.audit.name == "acme"
    picker._deployment.value = "zeta"
    picker._run.value = finished.folder.name
    assert picker.audit.folder == finished.folder


def test_a_what_if_of_another_gpu_gives_its_prediction(tmp_path):
    params = tmp_path / "example.yaml"
    simulated = "name: example, synthetic: {bottleneck: admission}"
    params.write_text(f"{{{simulated}, hardware: {{price_per_gpu_hour: 2}}}}")
    audit = open_audit(params, out_dir=tmp_path)
    said = repr(audit.what_if({"hardware.gpu": "B200"}))
    assert all(part in said for part in ("We predict", "output tokens/s", "cost the same"))
    priced = audit.what_if({"hardware.gpu": "B200", "hardware.price_per_gpu_hour": 9})
    assert "cost the same" not in repr(priced)
