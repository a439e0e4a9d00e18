"""The largest decode graph, in the spelling that takes effect on a given server."""

import json
import math
from collections.abc import Mapping
from typing import Any

from audit_lib.model.flags import FlagValue
from audit_lib.model.releases import Release, key_of
from audit_lib.model.settings import ServerSettings
from audit_lib.model.situation import round_up

LARGEST = "--cuda-graph-max-bs-decode"
CONFIG = "--cuda-graph-config"
_LARGEST = (LARGEST, "--cuda-graph-max-bs")
_LISTS = ("--cuda-graph-bs-decode", "--cuda-graph-bs")
# The spacing of the sizes that SGLang generates, up to each batch.
_GRID = ((8, 4), (256, 8), (512, 16), (math.inf, 32))


def alignment(settings: ServerSettings) -> int:
    """SGLang silently drops graph sizes that are not a multiple of this."""
    gathered = settings.attn_tp if settings.attn_dp > 1 or settings.all_to_all else 1
    return gathered * (2 if settings.args.get("enable_two_batch_overlap") else 1)


def covering(settings: ServerSettings, batch: int) -> int:
    """The smallest size that holds the batch and that SGLang would capture."""
    step = 1 if settings.graph_sizes else next(step for upto, step in _GRID if batch <= upto)
    return round_up(batch, math.lcm(alignment(settings), step))


def with_config(settings: ServerSettings, decode: Mapping[str, Any]) -> dict[str, FlagValue]:
    config = {**settings.args[key_of(CONFIG)], "decode": decode}
    return {CONFIG: json.dumps(config, separators=(",", ":"))}


def respelt(
    settings: ServerSettings, release: Release, flags: Mapping[str, FlagValue]
) -> tuple[dict[str, FlagValue], tuple[str, ...]]:
    """The flags to set and those to remove. A list of sizes, or the JSON, wins over the flag."""
    rest = {flag: value for flag, value in flags.items() if flag not in _LARGEST}
    top = next((flags[flag] for flag in _LARGEST if flag in flags), None)
    if not isinstance(top, int) or any(flag in flags for flag in (*_LISTS, CONFIG)):
        return dict(flags), ()
    sizes, config = _sizes(settings, top), settings.decode_graphs
    if config.get("bs") or (config.get("max_bs") and not sizes):
        listed = {"bs": list(sizes)} if sizes else {}
        return rest | with_config(settings, {**config, **listed, "max_bs": top}), ()

    def spelling(names: tuple[str, ...]) -> str:
        typed = (name for name in names if key_of(name) in settings.args)
        return next(typed, None) or release.spell(*names) or names[-1]

    spelt: dict[str, FlagValue] = {spelling(_LISTS): sizes} if sizes else {}
    if not sizes or release.has("largest_graph_cuts_list"):
        spelt[spelling(_LARGEST)] = top
    return rest | spelt, tuple(flag for flag in _LARGEST if flag not in spelt)


def _sizes(settings: ServerSettings, top: int) -> tuple[int, ...]:
    """A typed list that ends at `top`, with steps on the way there so that little is padded."""
    listed = settings.graph_sizes
    if not listed:
        return ()
    unit = alignment(settings)
    start = min(top, max((size for size in listed if size % unit == 0), default=0))
    added = {min(top, round_up(start + (top - start) * n / 3, unit)) for n in (1, 2, 3)}
    return tuple(sorted({size for size in listed if size < top} | added))
