"""Notebooks 02 to 04, whose cells assert that their own arithmetic agrees with the library's."""

import json
from pathlib import Path

import pytest

from tests.released.cells import code_cells, run_cells
from tests.timeline.build import MOE, REDUCE, US, decoding

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    """Rendering takes most of a notebook's time, and nbmake already does it."""
    for module in ("charts.figure", "svg"):
        monkeypatch.setattr(f"audit_lib.present.{module}.draw", lambda *_, **__: "<svg/>")


def run(folder, number, evidence, edit=("", ""), then="None", **params):
    """The value of `then`, a cell that follows the notebook's own."""
    data = {"name": "test", "evidence": list(map(str, evidence))} | params
    (folder / "params.yaml").write_text(json.dumps(data))
    cells = [cell.replace(*edit) for cell in code_cells(next(NOTEBOOKS.glob(f"{number}_*")))]
    return run_cells([*cells, then], params_file=folder / "params.yaml", out_dir=folder / "out")[-1]


@pytest.fixture
def traces(tmp_path):
    """In nine steps of 200 µs, rank 1's host launches a 40 µs kernel 100 µs late."""
    ranks = decoding(0, 2, steps=9), decoding(1, 2, steps=9, delay=100)
    paths = [tmp_path / f"run-TP-{rank.rank}.trace.json" for rank in ranks]
    for path, rank in zip(paths, ranks, strict=True):
        path.write_text(json.dumps(rank.document()))
    return paths


def test_the_timeline_jumps_to_the_longest_gap(tmp_path, traces):
    gap = run(tmp_path, "02", traces, then="gap")
    found = [gap[key] for key in ("label", "duration_ns", "before", "after")]
    assert found == ["rank 1", 100 * US, REDUCE, MOE]


def test_a_kernel_is_followed_by_rank_and_step(tmp_path, traces):
    by_step, known = run(tmp_path, "03", traces, then="by_step, known")
    assert by_step["time_ns"].to_list() == [40 * US] * 18
    split = known.sort("rank")["transfer", "waiting"].rows()
    assert split == [(9 * 60 * US, 9 * 100 * US), (9 * 60 * US, 0)]


@pytest.mark.parametrize(
    ("wanted", "names"), [(REDUCE[2:9].swapcase(), [REDUCE]), ("no such (name", [])]
)
def test_any_part_of_a_name_chooses_the_kernel(tmp_path, traces, wanted, names):
    edit = 'wanted = ""', f"wanted = {wanted!r}"
    assert run(tmp_path, "03", traces, edit, "chosen")["name"].to_list() == names


@pytest.mark.corpus
@pytest.mark.parametrize(
    "name",
    [
        "torch/sglang-qwen3moe-gb300-bs16",
        "torch/sglang-qwen3-8b-mi300x-decode.json.gz",
        "torch/sglang-deepseek-2layer-h200-eager.trace.json.gz",
        "torch/deepseek-v3-train-h800-ep64.json.gz",
        "torch/recsys-128rank",
        "nsys/graph-trace-rtx3060-schema3.24.sqlite",
        "nsys/launch-bound-a100.cuda_gpu_trace.csv",
        "nsys/julia-v100-schema3.1.sqlite.gz",
        "nsys/deepseek-ocr-decode.cuda_gpu_kern_sum.csv",
        "ncu/deepseek-ocr-gemm.details.csv",
    ],
)
def test_the_cells_hold_on_real_profiles(tmp_path, corpus, name):
    assert run(tmp_path, "02", [corpus / name], then="step.measured") == (
        "kern_sum" not in name and "ncu/" not in name
    )
    assert run(tmp_path, "03", [corpus / name], then="step.measured")


@pytest.mark.corpus
@pytest.mark.parametrize(
    "model", [{}, {"layout": {"tp": 8, "ep": 8}}, {"layout": {"tp": 72, "ep": 72}}]
)
@pytest.mark.parametrize("name", ["recorder-fp4-1k1k.pt", "v2lite-law.csv"])
def test_the_cells_hold_on_real_recordings(tmp_path, corpus, name, model):
    assert run(tmp_path, "04", [corpus / "experts" / name], then="step.measured", model=model)
