"""What the requests are: real prompts, a trace's shape, or the shape that the params state."""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from audit_lib.errors import ParamsError
from audit_lib.evidence.benchmark import Benchmark
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.formats import read_file
from audit_lib.evidence.load_run.stored import Segment, Shape, Source
from audit_lib.evidence.traffic import TrafficTrace
from audit_lib.files import Cache, digest
from audit_lib.live.job import Conversation, Turn
from audit_lib.live.prompts import read_prompts
from audit_lib.live.sample import IDS_IN_A_LAP, TraceSampler, cut
from audit_lib.measure.points.alike import same_workload
from audit_lib.params.live import Workload
from audit_lib.text import decode
from audit_lib.words import Words

WORDS = Words(__file__)

PRESETS: dict[str, dict[str, Any]] = {
    "single_stream": {
        "input_tokens": 1024,
        "output_tokens": 256,
        "concurrency": [1],
        "requests": 10,
    },
    "prefill": {
        "shared_prefix_tokens": 128 * 1024,
        "input_tokens": 4096,
        "output_tokens": 1,
        "concurrency": [1, 2, 4, 8, 16],
    },
    "decode": {
        "shared_prefix_tokens": 4096,
        "input_tokens": 16,
        "output_tokens": 512,
        "requests_per_gpu": [1, 2, 4, 8, 16, 32],
    },
}
LOAD_KEYS = ("concurrency", "requests_per_gpu", "request_rate", "replay_speed")
DEFAULT_LENGTHS = (1024, 256)
_STATED_KEYS = ("input_tokens", "length_spread", "shared_prefix_tokens", "turns")
_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "kind": {"enum": ["person", "place", "thing"]},
        "known": {"type": "boolean"},
    },
    "required": ["name", "kind", "known"],
    "additionalProperties": False,
}
_DEFAULT_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 16}


@dataclass(frozen=True, kw_only=True)
class Mix:
    """`draw(count, in_order)` gives that many requests, and the same ones every time.

    `primed` are the prefixes that are put in the cache before a point begins. `usual_streams`
    are the concurrencies of the benchmark that it follows, if any.
    """

    shape: Shape
    draw: Callable[[int, bool], list[Conversation]]
    primed: tuple[Segment, ...] = ()
    arrivals_s: NDArray[np.float64] | None = None
    least_context: int = 0
    usual_streams: tuple[int, ...] = ()
    warnings: list[str] = field(default_factory=list)


def with_preset(workload: Workload | None) -> Workload:
    workload = workload or Workload.model_construct()
    given = workload.model_fields_set
    if any(getattr(workload, key) for key in LOAD_KEYS):
        given = given | set(LOAD_KEYS)
    preset = PRESETS.get(workload.preset or "", {})
    return workload.model_copy(update={k: v for k, v in preset.items() if k not in given})


def mix_of(workload: Workload, held: Evidence) -> Mix:
    """Params that state no shape take it from a trace in the evidence, or from a benchmark."""
    for key in ("prompts", "trace", "json_schema"):
        if (path := getattr(workload, key)) and not path.is_file():
            raise ParamsError(f"workload.{key}: there is no file {path}.")
    if workload.prompts:
        return _of_prompts(workload, workload.prompts)
    if workload.trace:
        return _of_trace(workload, _trace_in(workload.trace))
    if workload.input_tokens:
        return _stated(workload, "stated", workload.input_tokens, DEFAULT_LENGTHS[1])
    if traces := held.of(TrafficTrace):
        return _of_trace(workload, max(traces, key=lambda trace: trace.requests.height))
    runs = [run for benchmark in held.of(Benchmark) for run in benchmark.runs]
    if sized := [run for run in runs if run.mean_input_tokens and run.mean_output_tokens]:
        alike = [run for run in sized if same_workload(run, sized[0])]
        inputs = fmean(run.mean_input_tokens or 0 for run in alike)
        outputs = fmean(run.mean_output_tokens or 0 for run in alike)
        mix = _stated(workload, "stated", round(inputs), round(outputs))
        streams = sorted({run.concurrency for run in alike if run.concurrency})
        return dataclasses.replace(mix, usual_streams=tuple(streams))
    return _stated(workload, "default", *DEFAULT_LENGTHS)


def schema_of(workload: Workload) -> dict[str, Any]:
    if workload.json_schema is None:
        return _DEFAULT_SCHEMA
    try:
        schema = json.loads(decode(workload.json_schema.read_bytes()))
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise ParamsError(f"workload.json_schema: {workload.json_schema} is not a JSON object.")
    return schema


def requests_of(
    mix: Mix, workload: Workload, count: int, in_order: bool, context: int | None
) -> tuple[list[Conversation], int]:
    """The requests of one point, and how many had to be shortened to fit the context."""
    share = _structured_share(workload)
    ignore_eos = not workload.prompts if workload.ignore_eos is None else workload.ignore_eos
    conversations, shortened = [], 0
    for index, conversation in enumerate(mix.draw(count, in_order)):
        marked = None if share is None else int((index + 1) * share) > int(index * share)
        turns, room = [], context or math.inf
        for turn in conversation.turns:
            fitting = turn if turn.prompt else _within(turn, room)
            shortened += fitting != turn
            if fitting:
                room -= sum(size for _, size in fitting.segments) + fitting.output_tokens
                structured = turn.structured if marked is None else marked
                turns.append(replace(fitting, structured=structured, ignore_eos=ignore_eos))
        conversations.append(replace(conversation, turns=tuple(turns)))
    return [conversation for conversation in conversations if conversation.turns], shortened


def _within(turn: Turn, room: float) -> Turn | None:
    prompt = sum(size for _, size in turn.segments)
    if prompt + turn.output_tokens <= room:
        return turn
    output = int(min(turn.output_tokens, max(room - prompt, room // 2)))
    if output < 1:
        return None
    return replace(turn, segments=cut(turn.segments, int(room) - output), output_tokens=output)


def _stated(workload: Workload, source: Source, inputs: int, default_output: int) -> Mix:
    w, outputs = workload, workload.output_tokens or default_output
    prefix = w.shared_prefix_tokens
    primed = tuple((-1 - group, prefix) for group in range(w.shared_prefixes) if prefix)
    name = f"{prefix}+" * bool(prefix) + f"{inputs}in-{outputs}out"
    name += f"-{w.turns}turns" * (w.turns > 1)
    details = (name, w.length_spread, w.length_correlation, len(primed), w.think_time_s)
    warnings = [WORDS("workload.default", inputs=inputs, outputs=outputs)]
    return Mix(
        shape=_shape(w, name, source, details, False),
        draw=partial(_draw_stated, w, (inputs, outputs), primed),
        primed=primed,
        least_context=0 if source == "default" else prefix + w.turns * (inputs + outputs),
        warnings=warnings if source == "default" else [],
    )


def _draw_stated(
    workload: Workload, means: tuple[int, int], primed: tuple[Segment, ...], count: int, _: bool
) -> list[Conversation]:
    """Lengths are log-normal, and rescaled so that every point has the stated means."""
    random, tie = np.random.default_rng(workload.seed), workload.length_correlation
    normal = random.standard_normal((count, 2))
    normal[:, 1] = tie * normal[:, 0] + math.sqrt(1 - tie**2) * normal[:, 1]
    spread = np.exp(math.sqrt(math.log1p(workload.length_spread**2)) * normal)
    lengths = np.maximum(1, np.rint(spread / spread.mean(axis=0) * means)).astype(int).tolist()
    turns = [Turn(((index, size),), output) for index, (size, output) in enumerate(lengths)]
    conversations = []
    for session, at in enumerate(range(0, count, workload.turns)):
        first, *later = turns[at : at + workload.turns]
        if primed:
            first = replace(first, segments=(primed[session % len(primed)], *first.segments))
        conversations.append(Conversation(session=session, turns=(first, *later)))
    return conversations


def _trace_in(path: Path) -> TrafficTrace:
    reading = read_file(path)
    if traces := Evidence((reading,)).of(TrafficTrace):
        return traces[0]
    problem = reading.problem or f"It is a {reading.kind} file, with no requests in it."
    raise ParamsError(f"workload.trace: {path.name}: {problem}")


def _of_trace(workload: Workload, trace: TrafficTrace) -> Mix:
    default_output = workload.output_tokens or DEFAULT_LENGTHS[1]
    sampler = TraceSampler(trace, workload.length_scale, default_output, workload.seed)
    name = Path(trace.file).name.partition(".")[0]
    name += f"-x{sampler.scale:.3g}" * (sampler.scale != 1)
    warnings = _unused(workload, "trace")
    if trace.requests["output_tokens"].null_count():
        warnings.append(WORDS("workload.no_output_length", length=default_output))
    if sampler.common_prefix:
        warnings.append(WORDS("workload.common_prefix"))
    elif not sampler.block_tokens:
        warnings.append(WORDS("workload.no_prefixes"))
    details = (name, trace.headline(), workload.replay, default_output)
    shape = _shape(workload, name, "trace", details, trace.requests["structured"].any())
    return Mix(
        shape=replace(shape, length_scale=sampler.scale, block_tokens=sampler.block_tokens),
        draw=sampler.draw,
        primed=(sampler.common_prefix,) if sampler.common_prefix else (),
        arrivals_s=_arrivals(trace),
        warnings=warnings,
    )


def _of_prompts(workload: Workload, path: Path) -> Mix:
    turns, warnings = read_prompts(path, workload.output_tokens or DEFAULT_LENGTHS[1])
    traces = Evidence((read_file(path),)).of(TrafficTrace)

    def request(index: int) -> Conversation:
        lap, place = divmod(index, len(turns))
        segments = tuple((name + lap * IDS_IN_A_LAP, size) for name, size in turns[place].segments)
        turn = replace(turns[place], segments=segments)
        return Conversation(session=index, turns=(turn,), lap=lap)

    details = (Cache().sha256(path), workload.output_tokens)
    return Mix(
        shape=_shape(
            workload,
            path.name.partition(".")[0],
            "prompts",
            details,
            any(t.structured for t in turns),
        ),
        draw=lambda count, _: [request(index) for index in range(count)],
        arrivals_s=_arrivals(traces[0]) if traces else None,
        warnings=warnings + _unused(workload, "prompts"),
    )


def _arrivals(trace: TrafficTrace) -> NDArray[np.float64] | None:
    times = trace.requests["arrival_s"]
    return None if times.null_count() or not times.max() else times.to_numpy()


def _unused(workload: Workload, source: str) -> list[str]:
    keys = [k for k in _STATED_KEYS if getattr(workload, k) != Workload.model_fields[k].default]
    return [WORDS("workload.unused", source=source, keys=", ".join(keys))] if keys else []


def _shape(
    workload: Workload, name: str, source: Source, details: tuple[Any, ...], has_schemas: bool
) -> Shape:
    share = _structured_share(workload)
    sending = share, workload.ignore_eos, workload.temperature, workload.burstiness
    kind = "stated" if source == "default" else source
    return Shape(
        name=name,
        dataset=f"{kind} {digest(details, sending, schema_of(workload))[:8]}",
        source=source,
        structured=has_schemas if share is None else share > 0,
        seed=workload.seed,
    )


def _structured_share(workload: Workload) -> float | None:
    """None leaves it to the trace or the prompts."""
    share = workload.structured_share
    return 1.0 if share is None and workload.json_schema else share
