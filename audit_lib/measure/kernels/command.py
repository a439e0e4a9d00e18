"""The Nsight Compute command for the kernels that matter."""

import json
import re
import shlex

import polars as pl

from audit_lib.measure.captures import Capture
from audit_lib.measure.kernel_classes import COMMUNICATION
from audit_lib.measure.kernel_classes.names import function_name
from audit_lib.measure.kernels.result import say

MATERIAL_SHARE = 0.03
MOST_KERNELS = 8
_LONGEST_WORD = 40
_OPTIONS = (
    "--target-processes all --devices 0 --profile-from-start off",
    "--set basic --filter-mode per-launch-config --launch-count 4",
    "--force-overwrite --export hot-kernels",
)


def ncu_capture(ranking: pl.DataFrame, url: str) -> Capture | None:
    """Communication kernels are left out: replayed on one rank, they hang the others."""
    talks = pl.col("kernel_class").is_in(sorted(COMMUNICATION))
    wanted = ranking.filter(
        pl.col("share") >= MATERIAL_SHARE,
        pl.col("bound").is_null(),
        ~talks,
        ~pl.col("name").str.contains(r"^mem(cpy|set)\d"),
    ).sort("share", descending=True, maintain_order=True)
    avoided = " ".join(ranking.filter(talks)["name"])
    words = [
        word
        for word in dict.fromkeys(map(_filter_word, wanted["name"]))
        if word and not re.search(rf"\b{word}", avoided)
    ][:MOST_KERNELS]
    if not words:
        return None
    body = json.dumps({"num_steps": 5, "activities": ["CUDA_PROFILER"]})
    pattern = shlex.quote(rf"regex:\b({'|'.join(words)})")
    lines = [
        "ncu " + " \\\n    ".join(_OPTIONS) + " \\",
        f"    --kernel-name-base demangled --kernel-name {pattern} \\",
        '    python3 -m sglang.launch_server "${YOUR_LAUNCH_FLAGS[@]}" --watchdog-timeout 3600',
        "# " + say("capture.start"),
        f"curl -X POST {shlex.quote(url.rstrip('/') + '/start_profile')} "
        '-H "Authorization: Bearer $SGLANG_ADMIN_API_KEY" -H "Content-Type: application/json" '
        f"-d {shlex.quote(body)}",
        "# " + say("capture.export"),
        "ncu --import hot-kernels.ncu-rep --csv --page raw --print-units base > hot-kernels.csv",
    ]
    return Capture(say("capture.what"), say("capture.why"), "\n".join(lines))


def _filter_word(name: str) -> str:
    """A plain word that ncu's spelling of the name holds too. ncu drops namespaces."""
    function = function_name(name).rpartition("::")[2]
    words = re.findall(r"\w+", name if function == "kernel" else function, re.ASCII)
    return max(words, key=len, default="")[:_LONGEST_WORD]
