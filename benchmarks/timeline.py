"""Time reading plus the whole timeline analysis, beside Holistic Trace Analysis (HTA).

    python -m venv /tmp/hta && /tmp/hta/bin/pip install HolisticTraceAnalysis==0.5.0 'pandas<3'
    python benchmarks/timeline.py CORPUS --hta /tmp/hta/bin/python [--large] [--ranks]
    python benchmarks/timeline.py CORPUS --release FOLDER

The input is the reference corpus's GB300 rank 0, tiled 20 times (605 MB of JSON). `--large` adds
ten times that, and `--ranks` 8 and 64 ranks. Each run is one fresh process, imports included.
`--release` takes nine turns with a checkout of the first release, and gives the median ratio.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

CHECKOUT = Path(__file__).parents[1]
OURS = """
import sys
from pathlib import Path
from audit_lib.measure.timeline import analyse
from audit_lib.evidence.collect import collect
from audit_lib.evidence.trace import Trace

timeline = analyse(collect([Path(sys.argv[1])]).of(Trace))
print(len(timeline.ranks), "rank(s),", {name: p.steps for name, p in timeline.phases.items()})
"""
RELEASED = OURS.replace("audit_lib.measure", "audit_lib.analysis")
HTA = """
import logging, sys, warnings
from hta.trace_analysis import TraceAnalysis

logging.disable()
warnings.simplefilter("ignore")
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
"""
# Inputs are made in a child too: a child's peak memory starts at that of its parent.
MAKE = """
import sys
from pathlib import Path
from tile_trace import as_rank, tile

sources, kind, count, folder = sorted(Path(sys.argv[1]).iterdir()), *sys.argv[2:]
if kind == "tiles":
    tile(sources[0], int(count), Path(folder, "tiled-TP-0.trace.json.gz"))
else:
    for rank in range(int(count)):
        target = Path(folder, f"many-TP-{rank}.trace.json.gz")
        as_rank(sources[rank % len(sources)], rank, int(count), target)
"""


def made(corpus: Path, scratch: Path, kind: str, count: int) -> Path:
    folder = scratch / f"{kind}-{count}"
    if not folder.exists():
        partial = Path(tempfile.mkdtemp(dir=scratch))
        sources = corpus.absolute() / "torch" / "sglang-qwen3moe-gb300-bs16"
        command = [sys.executable, "-c", MAKE, str(sources), kind, str(count), str(partial)]
        subprocess.run(command, cwd=Path(__file__).parent, check=True)
        partial.rename(folder)
    return folder


def run(label: str, python: str, script: str, folder: Path, checkout: Path = CHECKOUT) -> float:
    """Prints wall time, CPU time and peak memory; returns the wall time."""
    began = time.perf_counter()
    command = [python, "-c", script, str(folder)]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=checkout)
    assert child.stdout
    said = child.stdout.read().strip().rpartition("\n")[2]
    _, status, usage = os.wait4(child.pid, 0)
    wall = time.perf_counter() - began
    if status:
        sys.exit(f"{label} failed")
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{label:<24}{wall:7.1f} s wall {cpu:7.1f} s CPU {peak_mb:7,.0f} MB  {said}", flush=True)
    return wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--hta", help="a Python that has HTA installed")
    parser.add_argument("--release", type=Path, help="a checkout of the first release")
    parser.add_argument("--large", action="store_true", help="also 200 tiles (6 GB of JSON)")
    parser.add_argument("--ranks", action="store_true", help="also 8 and 64 ranks")
    parser.add_argument("--inputs", type=Path, help="an existing folder in which to keep inputs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.inputs or Path(temporary)).absolute()

        def ours(kind: str, count: int) -> float:
            folder = made(options.corpus, scratch, kind, count)
            return run(f"sglang-audit, {count} {kind}", sys.executable, OURS, folder)

        base = ours("tiles", 20)
        if options.release:
            arguments = sys.executable, RELEASED, scratch / "tiles-20", options.release
            turns = [ours("tiles", 20) / run("release, 20 tiles", *arguments) for _ in range(9)]
            print(f"We take {median(turns):.2f} of the release's time (goal: 1, in 400 MB)")
        if options.hta:
            peer = run("HTA, 20 tiles", options.hta, HTA, scratch / "tiles-20")
            print(f"HTA takes {peer / base:.1f} times as long (goal: 8, and we stay in 400 MB)")
        if options.large:
            ratio = ours("tiles", 200) / base
            print(f"10 times the input takes {ratio:.1f} times as long (goal: 12, in 2 GB)")
        if options.ranks:
            few, many = ours("ranks", 8), ours("ranks", 64)
            print(f"8 times the ranks take {many / few:.1f} times as long (goal: 8, in 2 GB)")


if __name__ == "__main__":
    main()
