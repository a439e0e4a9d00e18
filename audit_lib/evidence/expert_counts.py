"""How often each expert was picked, and where experts sit: recorder dumps, JSON and CSV."""

import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from audit_lib.errors import EvidenceError
from audit_lib.evidence import torch_archive
from audit_lib.evidence.record import Record
from audit_lib.evidence.sheet import Sheet, find_header, read_sheet
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_MAP_KEYS = ("physical_to_logical_map", "last_physical_to_logical_map")
_JSON_KEY = re.compile(r'(?<!\\)"(logical_count|(last_)?physical_to_logical_map)"\s*:\s*\[', re.I)
_PICKLE_KEY = re.compile(rb"logical_count|physical_to_logical_map|forward_pass_id")
_LAYER = ("layer_id", "layer", "layer_idx", "layer_index")
_EXPERT = ("expert_id", "expert", "expert_idx", "expert_index", "logical_expert_id")
_COUNT = ("count", "counts", "tokens", "num_tokens", "token_count", "load", "picks")
_STEP = ("step", "step_id", "forward_pass_id")
_EXPERT_COLUMN = re.compile(r"(?:expert_?|e)?(\d{1,5})")
_MOST_LAYERS, _MOST_SLOTS, _MOST_CELLS = 1024, 16384, 2**28
_AS_WRITTEN = "Send the file as the expert recorder wrote it"


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertCounts(Record):
    """`counts` is [steps, all layers, experts], without the buffer's unused rows.

    A table of sums has one step. A `per_pass` or `per_token` dump counts physical slots instead:
    it has the `placement` [all layers, slots] that names each slot's expert, the `rank` that
    wrote it, and the forward pass of each step.
    """

    kind: ClassVar[str] = "expert_counts"
    counts: NDArray[Any]
    placement: NDArray[np.int64] | None = None
    rank: int | None = None
    passes: tuple[int, ...] = ()

    def headline(self) -> dict[str, Any]:
        loads = self.counts.sum(axis=0, dtype=np.float64)
        if self.placement is not None:
            loads = by_expert(loads, self.placement)
        loads = loads[loads.any(axis=1)]
        return {
            "moe_layers": len(loads),
            "experts": loads.shape[1],
            "expert_max_over_mean": float((loads.max(axis=1) / loads.mean(axis=1)).mean()),
            "steps": len(self.counts) if len(self.counts) > 1 else None,
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertPlacement(Record):
    """`placement` is [all layers, slots]: the expert in each physical slot."""

    kind: ClassVar[str] = "expert_placement"
    placement: NDArray[np.int64]

    def headline(self) -> dict[str, Any]:
        layers, slots = self.placement.shape
        return {"layers": layers, "slots": slots, "experts": int(self.placement.max()) + 1}


def by_expert(slot_counts: NDArray[Any], placement: NDArray[np.int64]) -> NDArray[np.float64]:
    """[..., layers, slots] -> [..., layers, experts], adding up each expert's replicas."""
    found = np.zeros((*slot_counts.shape[:-1], int(placement.max()) + 1))
    layers = np.arange(len(placement))
    for slot in range(placement.shape[1]):
        found[..., layers, placement[:, slot]] += slot_counts[..., slot]
    return found


def recognises(source: Source) -> bool:
    if _is_torch_archive(source):
        head = source.raw_head
        return bool(_PICKLE_KEY.search(head)) or b"expert_distribution" in head[:512]
    if source.head_text.lstrip().startswith("{"):
        return bool(_JSON_KEY.search(source.head_text))
    return find_header(source.head_text[:65536], _is_header) is not None


def read(source: Source) -> list[Record]:
    if _is_torch_archive(source):
        documents = [torch_archive.load(source.raw())]
    elif source.head_text.lstrip().startswith("{"):
        documents = source.documents
    else:
        documents = [{"logical_count": _from_sheet(read_sheet(source.text(), _is_header), source)}]
    return [record for document in documents for record in _records(document, source.name)]


def _is_torch_archive(source: Source) -> bool:
    head = source.raw_head
    name_length = int.from_bytes(head[26:28], "little")
    return head[:4] == b"PK\x03\x04" and head[30:][:name_length].endswith(b"data.pkl")


def _records(document: Any, file: str) -> list[Record]:
    fields = {str(k).lower(): v for k, v in document.items()} if isinstance(document, dict) else {}
    placement = next((as_placement(fields[key]) for key in _MAP_KEYS if key in fields), None)
    if "records" in fields and placement is not None:
        return [_from_passes(fields["records"], placement, file)]
    found: list[Record] = []
    if "logical_count" in fields:
        counts = _numbers(fields["logical_count"], "logical_count", dimensions=(2, 3))
        steps = counts[None] if counts.ndim == 2 else counts
        found.append(ExpertCounts(file=file, counts=_compact(steps[_used(steps)])))
    if placement is not None:
        found.append(ExpertPlacement(file=file, placement=placement))
    if not found:
        raise EvidenceError("It has neither logical_count nor an expert map", _AS_WRITTEN)
    return found


def _from_passes(records: Any, placement: NDArray[np.int64], file: str) -> ExpertCounts:
    if not isinstance(records, list) or not all(isinstance(one, dict) for one in records):
        raise EvidenceError("Its records are not a list of forward passes", _AS_WRITTEN)
    _check_size(len(records), *placement.shape)
    passes: dict[int, NDArray[Any]] = {}
    for index, record in enumerate(records):
        number = record.get("forward_pass_id")
        number = number if isinstance(number, int) else index
        passes[number] = passes.get(number, 0) + _slot_counts(record, placement)
    steps = np.array(list(passes.values())).reshape(-1, *placement.shape)
    used = _used(steps)
    rank = records[0].get("rank")
    return ExpertCounts(
        file=file,
        counts=_compact(steps[used]),
        placement=placement,
        rank=rank if isinstance(rank, int) else None,
        passes=tuple(number for number, keep in zip(passes, used, strict=True) if keep),
    )


def _slot_counts(record: dict[str, Any], placement: NDArray[np.int64]) -> NDArray[Any]:
    """Early `per_token` dumps have only each token's slots, padded with -1."""
    if "global_physical_count" in record:
        counts = _numbers(record["global_physical_count"], "global_physical_count", (2,))
    else:
        picks = _numbers(record.get("topk_ids_of_layer"), "topk_ids_of_layer", (3,), least=-1)
        slots = placement.shape[1]
        chosen = (layer[(layer >= 0) & (layer < slots)].astype(np.int64) for layer in picks)
        counts = np.array([np.bincount(layer, minlength=slots) for layer in chosen])
    if counts.shape != placement.shape:
        raise EvidenceError("A pass's counts do not have the shape of the expert map", _AS_WRITTEN)
    return counts


def _numbers(value: Any, name: str, dimensions: tuple[int, ...], least: int = 0) -> NDArray[Any]:
    try:
        array = value.array() if isinstance(value, torch_archive.Tensor) else _from_lists(value)
    except (ValueError, TypeError, OverflowError):
        raise EvidenceError(
            f"{name} is not a table of numbers in equal rows", _AS_WRITTEN
        ) from None
    if array.ndim not in dimensions:
        shape = " x ".join(map(str, array.shape)) or "one number"
        raise EvidenceError(f"{name} is {shape}, not layers x experts", _AS_WRITTEN)
    if not ((array >= least) & (array < 2.0**62)).all():
        raise EvidenceError(f"{name} holds a negative or missing value", _AS_WRITTEN)
    return array


def _from_lists(value: Any) -> NDArray[Any]:
    """A pickle can repeat one list inside another, so the size is checked before it is built."""
    shape: list[int] = []
    first = value
    while isinstance(first, list) and first and len(shape) < 4:
        shape.append(len(first))
        first = first[0]
    if len(shape) > 3:
        raise ValueError("nested too deeply")
    _check_size(*shape)
    return np.array(value, dtype=np.float64)


def _check_size(*shape: int) -> None:
    if math.prod(shape) > _MOST_CELLS:
        raise EvidenceError(f"It holds more than {_MOST_CELLS:,} counts", "Record fewer steps")


def as_placement(value: Any) -> NDArray[np.int64]:
    """A `physical_to_logical_map` as [layers, slots], with every expert in every layer."""
    numbers = _numbers(value, "physical_to_logical_map", (2,))
    placement = numbers.astype(np.int64)
    experts = int(placement.max(initial=0)) + 1
    whole = placement.size and (placement == numbers).all()
    if not whole or any(len(np.unique(layer)) != experts for layer in placement):
        raise EvidenceError(
            "The expert map leaves an expert without a slot in some layer",
            "Send the file that the server was started with",
        )
    return placement


def _used(steps: NDArray[Any]) -> NDArray[np.bool_]:
    used = np.asarray(steps.any(axis=(1, 2)))
    if not used.any():
        raise EvidenceError(
            "Every count is zero, so it says nothing about balance",
            "Start the recorder, send traffic, then dump. The flashinfer_trtllm MoE runner can "
            "route past the recorder: record with another --moe-runner-backend",
        )
    return used


def _compact(counts: NDArray[Any]) -> NDArray[Any]:
    """Whole numbers in the smallest type that holds them: there may be a dump for each rank."""
    small = counts.astype(np.min_scalar_type(int(counts.max())))
    return small if (small == counts).all() else counts


def _is_header(keys: list[str]) -> bool:
    found = set(keys)
    long = found & set(_EXPERT) and found & set(_COUNT)
    wide = sum(bool(_EXPERT_COLUMN.fullmatch(key)) for key in keys) >= 4
    return bool(found & set(_LAYER) and (long or wide))


def _from_sheet(sheet: Sheet, source: Source) -> NDArray[np.float64]:
    """A row for each layer and expert, or a row for each layer with a column for each expert."""
    layer_at, step_at = sheet.column(*_LAYER), sheet.column(*_STEP)
    expert_at, count_at = sheet.column(*_EXPERT), sheet.column(*_COUNT)
    wide = {at: int(m[1]) for at, k in enumerate(sheet.keys) if (m := _EXPERT_COLUMN.fullmatch(k))}
    steps: dict[str, int] = {}
    cells: list[tuple[int, int, int, float]] = []
    for row, line in zip(sheet.rows, sheet.line_numbers, strict=True):
        layer = _index(row[layer_at or 0], _MOST_LAYERS)
        if expert_at is None or count_at is None:
            columns: dict[int, int | None] = dict(wide)
        else:
            columns = {count_at: _index(row[expert_at], _MOST_SLOTS)}
        step = steps.setdefault("" if step_at is None else row[step_at], len(steps))
        for at, expert in columns.items():
            count = None if layer is None or expert is None else sheet.number(row[at], line)
            if layer is None or expert is None or count is None:
                source.warn(WORDS("experts.empty_cells"))
            else:
                cells.append((step, layer, expert, count))
    if not cells:
        raise EvidenceError("It has a header but no counts", "Export the table with its rows")
    table = np.array(cells)
    where = table[:, :3].astype(np.int64)
    if where[:, 2].min() == 1 and where[:, 2].max() % 2 == 0:
        source.warn(WORDS("experts.from_one"))
        where[:, 2] -= 1
    if len(np.unique(where, axis=0)) < len(where):
        source.warn(WORDS("experts.repeated"))
    shape = (where.max(axis=0) + 1).tolist()
    _check_size(*shape)
    counts = np.zeros(shape)
    np.add.at(counts, tuple(where.T), table[:, 3])
    return counts


def _index(cell: str, limit: int) -> int | None:
    match = re.fullmatch(r"(?:layer|expert)?[ _]?(\d{1,5})(?:[.,]0*)?", cell, re.I | re.A)
    return int(match[1]) if match and int(match[1]) < limit else None
