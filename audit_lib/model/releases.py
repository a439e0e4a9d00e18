"""SGLang's releases: which one a server runs, and which rows of `rules.toml` hold for it.

Logs never state the release and many builds report 0.0.0, so the settings often tell it.
"""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from audit_lib.words import Words

WORDS = Words(__file__, "notes.toml")

Row = Mapping[str, Any]


class Era(IntEnum):
    """A release whose source was read, and those after it up to the next."""

    V0_4 = 0
    V0_5_2 = 1
    V0_5_9 = 2
    V0_5_12 = 3
    V0_5_16 = 4
    V0_5_20 = 5
    V0_5_23 = 6
    V1 = 7


NAMES = ("0.4.10", "0.5.2", "0.5.9", "0.5.12", "0.5.16", "0.5.20", "0.5.23", "1.0.1")
_FIRSTS = ((0,), (0, 5), (0, 5, 9), (0, 5, 12), (0, 5, 16), (0, 5, 20), (0, 5, 23), (1,))
TABLE = tomllib.loads(Path(__file__).with_name("rules.toml").read_text(encoding="utf-8"))


def _eras(row: Row) -> range:
    first = NAMES.index(row["since"]) if "since" in row else 0
    return range(first, NAMES.index(row["before"]) if "before" in row else len(NAMES))


@cache
def rows(section: str, era: Era) -> tuple[Row, ...]:
    return tuple(row for row in TABLE[section] if era in _eras(row))


FLAGS = {f"--{name}": _eras(row) for row in TABLE["flags"] for name in row["names"].split()}
"""Every flag that an audit writes or reasons about, with the eras that accept it."""
_FEATURES = {name: _eras(row) for name, row in TABLE["features"].items()}

# A server's report has a key for every setting. The first of these that it has tells its era.
_MARKERS = (
    (Era.V1, ("attn_dp_size",)),
    (Era.V0_5_20, ("enable_tp_lm_head_all_to_all",)),
    (Era.V0_5_16, ("cuda_graph_config", "cuda_graph_max_bs_decode", "cuda_graph_bs_decode")),
    (Era.V0_5_16, ("disable_decode_cuda_graph",)),
    (Era.V0_5_12, ("detokenizer_worker_num",)),
    (Era.V0_5_9, ("prefill_max_requests", "admin_api_key", "enable_priority_scheduling")),
    (Era.V0_5_2, ("moe_a2a_backend", "tokenizer_worker_num")),
    (Era.V0_4, ("enable_deepep_moe", "enable_ep_moe")),
    (Era.V0_5_9, ("cuda_graph_max_bs", "cuda_graph_bs", "disable_cuda_graph")),
    (Era.V0_5_9, ("enable_dp_attention",)),
)
_GONE_IN_V1 = "show_time_cost"
_WHOLE_DUMP_KEYS = 100
# The flags whose value goes to a key of another name.
_KEYS = {f"--fp{bits}-gemm-backend": f"fp{bits}_gemm_runner_backend" for bits in (4, 8)}
_FLAG_OF = {key: flag for flag, key in _KEYS.items()}


def key_of(flag: str) -> str:
    return _KEYS.get(flag) or flag.removeprefix("--").replace("-", "_")


def flag_of(key: str) -> str:
    return _FLAG_OF.get(key) or f"--{key.replace('_', '-')}"


@dataclass(frozen=True)
class Release:
    """`keys` are those of a whole `server_args` dump, when that is what the era came from."""

    era: Era
    note: str
    keys: frozenset[str] = frozenset()

    def accepts(self, flag: str) -> bool:
        """A flag that the table lacks is taken to exist, unless the server's report lacks it."""
        eras = FLAGS.get(flag)
        if eras is None:
            return not self.keys or key_of(flag) in self.keys
        if self.era >= eras.stop:
            return False
        if self.keys and eras.start > 0:
            return key_of(flag) in self.keys
        return self.era in eras

    def spell(self, *flags: str) -> str | None:
        """The first of these spellings that the release accepts."""
        return next(filter(self.accepts, flags), None)

    def dp_attention(self, ranks: int) -> dict[str, int]:
        if self.accepts("--attn-dp-size"):
            return {"--attn-dp-size": ranks}
        return {"--enable-dp-attention": True, "--dp-size": ranks}

    def expert_parallel(self, groups: int) -> dict[str, int]:
        return {"--enable-ep-moe": True} if self.era == Era.V0_4 else {"--ep-size": groups}

    def deepep(self) -> dict[str, str | bool]:
        if self.accepts("--moe-a2a-backend"):
            return {"--moe-a2a-backend": "deepep"}
        return {"--enable-deepep-moe": True}

    def has(self, feature: str) -> bool:
        return self.era in _FEATURES[feature]


def infer_release(
    args: Mapping[str, Any], reported: str | None = None, stated: str | None = None
) -> Release:
    """From the version stated in the params, else the server's keys, else its reported version.

    `args` are a server's report, or typed flags. Only a report has keys that are unset.
    """
    whole = frozenset(args) if len(args) >= _WHOLE_DUMP_KEYS else frozenset()
    typed = not whole and not any(value is None or value is False for value in args.values())
    fitting = _eras_accepting(args) if typed else list(Era)
    if (era := _era_of(stated)) is not None:
        # A version between two that were read may already have the later one's flags.
        early = era not in fitting and era + 1 in fitting and NAMES[era] not in str(stated)
        era = Era(era + 1) if early else era
        return Release(era, WORDS("releases.stated", version=stated))
    by_keys = _era_of_flags(fitting) if typed else _era_of_report(args)
    if (era := _era_of(reported)) is not None:
        era = by_keys if whole and by_keys is not None else era
        return Release(era, WORDS("releases.reported", version=reported), whole)
    if by_keys is not None:
        note = WORDS("releases.resembled", version=NAMES[by_keys])
        return Release(by_keys, note, whole)
    note = WORDS("releases.unknown", version=NAMES[Era.V1])
    return Release(Era.V1, note)


def _era_of_report(args: Mapping[str, Any]) -> Era | None:
    era = next((era for era, keys in _MARKERS if any(key in args for key in keys)), None)
    return Era.V0_5_23 if era == Era.V1 and _GONE_IN_V1 in args else era


def _eras_accepting(args: Mapping[str, Any]) -> list[Era]:
    """Those that accept the most of these flags and values: all of them, unless two clash."""
    spans = [FLAGS[flag] for flag in map(flag_of, args) if flag in FLAGS]
    words = (value.lower() for value in args.values() if isinstance(value, str))
    spans += [_FEATURES[word] for word in words if word in _FEATURES]
    accepted = {era: sum(era in span for span in spans) for era in Era}
    return [era for era in Era if accepted[era] == max(accepted.values())]


def _era_of_flags(fitting: list[Era]) -> Era | None:
    """Among older releases, 0.5.12's spellings are those that the most others accept."""
    if Era.V1 in fitting:
        return Era.V1 if fitting[0] >= Era.V0_5_16 else None
    return min(fitting, key=lambda era: abs(era - Era.V0_5_12))


def _era_of(version: str | None) -> Era | None:
    """None for a development build."""
    match = re.search(r"(\d+)\.(\d+)(?:\.(\d+))?", version or "")
    numbers = tuple(int(part or 0) for part in match.groups()) if match else ()
    return max(era for era in Era if numbers >= _FIRSTS[era]) if any(numbers) else None
