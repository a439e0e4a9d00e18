"""`sglang-audit`, run as a user runs it. Most workspaces here hold one tiny notebook, for speed."""

import json
import subprocess
import sys

import pytest

from audit_lib import open_audit
from audit_lib.engagement import publish, runner
from audit_lib.engagement.starter import is_unedited_template
from tests.engagement.helpers import SWEEP, cli, deployment, notebook, results, runs

COUNTING = "open('../count', 'a').write('x')"


def test_init_never_overwrites(tmp_path):
    assert cli("init", ".", cwd=tmp_path).returncode == 0
    assert len(list(tmp_path.glob("notebooks/*.ipynb"))) == 7
    (tmp_path / "params/example.yaml").write_text("mine")
    assert "kept" in cli("init", ".", cwd=tmp_path).stdout
    assert (tmp_path / "params/example.yaml").read_text() == "mine"


def test_inspect_prints_a_line_per_file_and_fails_on_a_problem(tmp_path):
    (tmp_path / "a").write_text(SWEEP)
    (tmp_path / "b").write_text("hello")
    done = cli("inspect", "--json", "a", "b", "c", cwd=tmp_path)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(e["file"], e["kind"], "problem" in e) for e in lines] == [
        *(("a", "benchmark", False), ("b", None, True), ("c", None, True))
    ]
    assert done.returncode == 1


def test_the_shipped_notebooks_audit_a_folder_and_leak_no_key(tmp_path):
    params = deployment(tmp_path)
    (tmp_path / "evidence/acme/server.log").write_text(
        "HF_TOKEN=s3cr3t\n[2026-01-01 00:00:00] server_args=ServerArgs(model_path='m', tp_size=8, "
        "api_key='s3cr3t', admin_api_key='s3cr3t')\n[2026-01-01 00:00:09 TP0] Decode batch. "
        "#running-req: 8, #token: 9, token usage: 0.01, cuda graph: True, "
        "gen throughput (token/s): 500.0, #queue-req: 0\n"
    )
    done = cli("run", params, cwd=tmp_path)
    (run,) = runs(tmp_path)
    assert (done.returncode, done.stdout.strip()) == (0, str(run / "report.html"))
    assert len(list(run.glob("*.ipynb"))) == 7
    assert results(run)["cost"]["cost_per_million_output_tokens"] == pytest.approx(4)
    record = json.loads((run / "run.json").read_text())
    assert [len(file["sha256"]) for file in record["inputs"]["baseline"]] == [64, 64]
    for path in (tmp_path / "reports").rglob("*"):
        assert path.is_dir() or b"s3cr3t" not in path.read_bytes(), path
    for path in run.glob("*.ipynb"):
        assert "jupyter.widget-view" not in path.read_text()
        assert "Synthetic data" not in path.read_text()


@pytest.mark.parametrize("option", [("-f", "params/acme.yaml"), ("-p", "param_file", "x")])
def test_papermill_never_audits_the_example_by_mistake(tmp_path, option):
    cli("init", ".", cwd=tmp_path)
    deployment(tmp_path)
    command = [sys.executable, "-m", "papermill", "notebooks/00_scope.ipynb", "out.ipynb", *option]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "-p params_file FILE" in done.stderr
    assert not (tmp_path / "reports").exists()


def test_bare_papermill_takes_a_params_file(tmp_path):
    cli("init", ".", cwd=tmp_path)
    deployment(tmp_path)
    arguments = "notebooks/05_cost_per_token.ipynb out.ipynb -p params_file params/acme.yaml"
    subprocess.run(
        [sys.executable, "-m", "papermill", *arguments.split()], cwd=tmp_path, check=True
    )
    assert "4.00 USD" in (tmp_path / "out.ipynb").read_text()


def test_a_pattern_passes_over_the_templates_and_files_left_out_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_left", lambda *_: [])
    cli("init", ".", cwd=tmp_path)
    (tmp_path / "params/example.yaml").unlink()
    assert is_unedited_template(tmp_path / "params/live.yaml")
    (tmp_path / "params/live.yaml").unlink()  # should the guard break, no server is called
    deployment(tmp_path, sweep="")
    done = cli("run", "params/*.yaml", cwd=tmp_path)
    assert done.returncode == 0
    assert "offline.yaml is an unedited template" in done.stderr
    assert "acme/sweep.csv was left out. The file is empty" in done.stderr


def test_a_note_made_while_the_notebooks_run_is_in_the_report(tmp_path, monkeypatch):
    params = deployment(tmp_path)

    def note_then_publish(inputs, run, study, ahead):
        assert "report.html" in ahead.files
        open_audit(params, out_dir=tmp_path / "reports").note("The contract ends in May.")
        publish.publish(inputs, run, study, ahead)

    monkeypatch.setattr(runner, "publish", note_then_publish)
    assert cli("run", params, "--steps", "0", cwd=tmp_path).returncode == 0
    assert "The contract ends in May." in (runs(tmp_path)[0] / "report.html").read_text()


def test_wrong_params_exit_2_and_name_the_key(tmp_path):
    done = cli("run", deployment(tmp_path, evidence=["nowhere"]), cwd=tmp_path)
    assert done.returncode == 2
    assert "evidence[0]: nothing matches" in done.stderr


def test_a_failed_notebook_is_kept_and_resume_redoes_only_what_is_needed(tmp_path):
    params = deployment(tmp_path)
    notebook(tmp_path, "00_first.ipynb", COUNTING)
    notebook(tmp_path, "01_second.ipynb", "1 / 0")
    done = cli("run", params, cwd=tmp_path)
    (run,) = runs(tmp_path)
    assert done.returncode == 1
    assert "01_second.ipynb failed" in done.stderr
    assert "ZeroDivisionError" in (run / "01_second.ipynb").read_text()
    assert not (run / "audit.json").exists()

    notebook(tmp_path, "01_second.ipynb", "")
    assert cli("run", params, "--resume", cwd=tmp_path).returncode == 0
    assert "nothing has changed" in cli("run", params, "--resume", cwd=tmp_path).stderr
    assert (runs(tmp_path), (tmp_path / "count").read_text()) == ([run], "x")

    deployment(tmp_path, sweep=SWEEP.replace("1000", "2000"))
    cli("run", params, "--resume", "--steps", "1", cwd=tmp_path)
    newest = runs(tmp_path)[1]
    assert [path.name for path in newest.glob("*.ipynb")] == ["01_second.ipynb"]
    assert results(newest)["cost"]["cost_per_million_output_tokens"] == pytest.approx(2)


def test_the_check_fails_on_a_missed_target_and_on_a_regression_until_it_is_mended(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(runner, "_left", lambda *_: [])  # the gate reads results, not notebooks

    def status(rate, **targets):
        params = deployment(tmp_path, sweep=SWEEP.replace("1000", rate), targets=targets)
        return cli("run", params, "--check", cwd=tmp_path).returncode

    assert status("1000", output_tokens_per_s=1200) == 3
    assert status("1000", output_tokens_per_s=900) == 0
    assert [status(rate) for rate in ("600", "600", "995")] == [3, 3, 0]
    # Neither an unchecked run of the same files, nor a run of other loads, hides a regression.
    for sweep in (SWEEP.replace("8,", "9,").replace("32,", "33,"), SWEEP.replace("1000", "700")):
        cli("run", deployment(tmp_path, sweep=sweep, targets={}), cwd=tmp_path)
    done = cli("run", "params/acme.yaml", "--check", cwd=tmp_path)
    assert (done.returncode, "995 tokens/s before, 700 now" in done.stderr) == (3, True)
