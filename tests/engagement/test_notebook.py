"""How the workbook behaves between cells, and between notebooks."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from audit_lib import AuditError, open_audit, pick_audit
from audit_lib.engagement import jupyter, step
from audit_lib.present.steps import STEPS
from tests.engagement.helpers import deployment
from tests.released.cells import code_cells, notebook_shell, run_cells

OPEN = """audit = open_audit(params_file, run_id=run_id)
step, t = audit.step("cost"), audit.tables"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a cell as JupyterLab does, with `acme` open."""
    monkeypatch.chdir(tmp_path)
    deployment(tmp_path)
    deployment(tmp_path, "zeta")
    with notebook_shell() as run_cell:

        def run(cell, cell_id=None):
            request = {"content": {"allow_stdin": True}, "metadata": {"cellId": cell_id}}
            jupyter._shell().kernel = SimpleNamespace(get_parent=lambda: request)
            return run_cell(cell)

        run("from audit_lib import open_audit, pick_audit\nparams_file = run_id = None")
        run(OPEN)
        yield run


def test_a_cell_runs_only_when_it_has_what_it_needs(run):
    assert run("%%needs t.files, step.measured\nrows = t.files.height\nrows + 1") == 2
    assert run("%%needs t.scan('files').filter(kind='nothing'), undefined\n1 / 0") is None
    assert run("%%needs None\n1 / 0") is None
    with pytest.raises(AssertionError):
        run("%%needs t.files\nassert rows == 2")


def test_a_step_without_evidence_says_so_once(run):
    timeline = run("audit.step('timeline')")
    assert "no evidence" in repr(timeline.gather())
    assert {repr(timeline.show(name)) for name in timeline.exhibits} == {""}


def test_the_pickers_choice_holds_for_every_notebook_that_names_no_file(run):
    pick_audit()._deployment.value = "zeta"
    assert (open_audit().name, pick_audit().audit.name) == ("zeta", "zeta")
    assert open_audit("params/acme.yaml").name == "acme"
    assert open_audit().name == "zeta"


def test_a_file_typed_into_the_first_cell_is_chosen_too(run):
    run(f"params_file = 'params/zeta.yaml'\n{OPEN}")
    assert open_audit().name == "zeta"


def test_after_a_failed_open_no_cell_shows_the_deployment_from_before(run):
    run("files = t.files")
    with pytest.raises(AuditError):
        run("other = open_audit('params/none.yaml')")
    assert run("audit.name") == "acme"
    with pytest.raises(AuditError, match=r"one of params/acme\.yaml, params/zeta\.yaml"):
        run(f"params_file = 'params/zeat.yaml'\n{OPEN}")
    for cell in ("step.answer()", "t.files", "audit.results()", "%%needs files\nfiles"):
        with pytest.raises(AuditError, match="from the top"):
            run(cell)
    assert "acme" not in repr(run("audit"))


def test_a_mistyped_run_id_says_that_it_starts_a_new_run(run, capsys):
    known = run("audit.folder.name")
    run(f"run_id = 'frist'\n{OPEN}")
    assert f"starts a new run. The latest runs are {known}." in capsys.readouterr().out


def test_params_edited_since_opening_are_not_ignored(run, tmp_path, capsys):
    params = tmp_path / "params/acme.yaml"
    params.write_text(params.read_text() + "# only a comment\n")
    run("step.answer()")
    assert not capsys.readouterr().err
    deployment(tmp_path, customer="Acme")
    run("t.files; step.answer()")
    assert capsys.readouterr().err.count("acme.yaml has changed") == 1
    with pytest.raises(AuditError, match="no report was written"):
        run("audit.report()")


def test_running_an_edited_cell_again_leaves_one_version(run):
    run("audit.note('Frist.'); audit.note('Second.'); audit.add_item('a', 'A', 'Why')", "one")
    run("audit.note('Elsewhere.')", "two")
    run("audit.note('First.'); audit.note('Second.'); audit.add_item('b', 'B', 'Why')", "one")
    assert run("audit.notes['text'].to_list()") == ["First.", "Second.", "Elsewhere.", "B. Why."]
    with pytest.raises(AuditError):
        run("audit.note('First, with a wrong step.', step='nowhere')", "one")
    assert run("audit.notes['text'][0]") == "First."


def test_a_cell_that_fails_after_its_open_leaves_nothing_from_before(run):
    run("files = t.files")
    with pytest.raises(AuditError, match="no variant"):
        run(f"params_file = 'params/zeta.yaml'\n{OPEN}".replace('"cost"', '"cost", "graphs"'))
    for cell in ("step.answer()", "t.files", "%%needs files\nfiles"):
        with pytest.raises(AuditError, match="from the top"):
            run(cell)
    run(OPEN)
    with pytest.raises(ZeroDivisionError):
        run("1 / 0")
    assert run("audit.name") == "zeta"


def test_a_note_that_run_all_carries_into_another_deployment_is_pointed_out(run, capsys):
    note = "audit.note('Acme doubles its traffic in May.')"
    run(note, "one")
    run(note, "one")
    assert not capsys.readouterr().err
    run(f"params_file = 'params/zeta.yaml'\n{OPEN}")
    run(note, "one")
    assert "for acme, and it will now be in the report of zeta" in capsys.readouterr().err
    run("audit.note('Zeta does not.')", "one")
    assert not capsys.readouterr().err


def test_an_empty_exhibit_of_a_measured_step_says_what_it_lacks(run):
    audit = run("audit")
    assert repr(audit.step("roadmap").show("launch")).startswith("There is no command")
    for name in STEPS:
        assert set(step._WORDS[name]) <= set(audit.step(name).exhibits)


def test_notebook_06_does_not_advise_a_dismissed_item(tmp_path, monkeypatch):
    for module in ("charts.figure", "svg"):
        monkeypatch.setattr(f"audit_lib.present.{module}.draw", lambda *_, **__: "<svg/>")
    params = tmp_path / "example.yaml"
    params.write_text("{name: example, synthetic: {bottleneck: admission}}")
    audit = open_audit(params, out_dir=tmp_path)
    first = audit.combine()["id"][0]
    audit.dismiss_item(first, "Tried last month.")
    cells = code_cells(Path(__file__).parents[2] / "notebooks/06_roadmap.ipynb")[:-1]
    *_, (best, by_hand) = run_cells([*cells, "best, simple"], params_file=params, out_dir=tmp_path)
    assert best.filter(id=first)["chosen", "advised"].rows() == [(True, False)]
    assert by_hand["id"][0] != first
