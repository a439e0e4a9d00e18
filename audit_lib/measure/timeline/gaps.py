"""Gives every idle nanosecond a cause, from what the host was doing just then."""

import numpy as np
import polars as pl

from audit_lib.measure.timeline.host import named
from audit_lib.measure.timeline.intervals import Intervals, Times, covering, edges, union, union_of
from audit_lib.measure.timeline.result import IDLE_CAUSES
from audit_lib.words import Words

WORDS = Words(__file__)

# A GPU pauses for microseconds between queued kernels; any longer, and it waits for something.
NODE_PAUSE_NS = 10_000
QUEUE_PAUSE_NS = 100_000
# A host that launches kernels one by one, no further ahead of the GPU than this, sets its pace.
AHEAD_NS = 100_000
# The host is still launching while its CUDA calls are no further apart than this.
IN_STEP_PAUSE_NS = 5_000_000
OUT_OF_STEP_PAUSE_NS = 200_000
# Decode steps this close serve the same requests, so the host was not waiting for one.
BETWEEN_DECODES_NS = 50_000_000
# A rank that waits this long for requests may have none, or may wait for a stalled rank.
LONG_RECEIVE_NS = 100_000_000
# A loop that asks for a batch this often without running one has no request to serve.
IDLE_POLLS = {"poll": 3, "broadcast": 8, "no_request": 1}
LONGEST_GAPS = 20
NOT_TRACED = WORDS("host.not_traced")
UNSEEN = WORDS("host.unseen")

_CAUSE = pl.Enum(IDLE_CAUSES)
_SYNC = r"(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Free$"
_BLOCKING_COPY = (
    r"^(cuda|cu|hip)Memcpy(2D|3D|[HD]to[HD]|WithStream|(To|From)Symbol)?(_v2)?(_ptds)?$"
)


def explain_gaps(
    idle: Intervals,
    work: pl.DataFrame,
    calls: pl.DataFrame,
    roles: pl.DataFrame,
    marks: pl.DataFrame,
) -> pl.DataFrame:
    """Pieces that tile `idle`: start_ns, end_ns, cause, host. `work` is in order of start."""
    following = np.searchsorted(work["start_ns"].to_numpy(), idle.ends).clip(max=work.height - 1)
    start, end = pl.col("start_ns"), pl.col("end_ns")
    queued = (pl.col("launch_ns") <= start) & (end - start <= NODE_PAUSE_NS)
    gaps = (
        work.select("launch_ns", "launched_ns", "thread", "call", "in_graph")[following]
        .with_columns(start_ns=pl.Series(idle.starts), end_ns=pl.Series(idle.ends))
        .with_columns(
            ready_ns=pl.when(queued).then(start).otherwise(pl.col("launched_ns").clip(start, end))
        )
    )
    pieces = [_after_launch(gaps.filter(pl.col("ready_ns") < end))]
    waits = gaps.filter(pl.col("ready_ns") > start).with_columns(end_ns="ready_ns")
    blocking = _blocking_calls(calls, work)
    for (thread,), own in waits.partition_by("thread", as_dict=True).items():
        mine = pl.col("thread") == pl.lit(thread, pl.Int32)
        layers = _layers(own, mine, calls.filter(mine), blocking.filter(mine), roles, marks)
        pieces.append(_painted(own, layers, blocking.filter(mine)))
    return pl.concat(pieces).sort("start_ns")


def _after_launch(gaps: pl.DataFrame) -> pl.DataFrame:
    """The part of each gap in which the next activity had already been launched."""
    unseen = pl.col("end_ns") - pl.col("ready_ns") > QUEUE_PAUSE_NS
    ahead = pl.col("in_graph") | (pl.col("start_ns") - pl.col("launch_ns") > AHEAD_NS)
    queued = (pl.col("ready_ns") == pl.col("start_ns")) & ahead
    cause = pl.when(unseen).then(_cause("unknown")).when(queued).then(_cause("queued"))
    host = pl.when(unseen).then(_text(UNSEEN)).when(queued).then(_text(WORDS("host.queued")))
    return gaps.select(
        start_ns="ready_ns",
        end_ns="end_ns",
        cause=cause.otherwise(_cause("launch")),
        host=host.otherwise(pl.col("call").fill_null(_text(NOT_TRACED))),
    )


def _blocking_calls(calls: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    """PyTorch's blocking copy is an asynchronous one and then a synchronisation."""
    pageable = work.filter(named(work, "Pageable"), kind="memcpy")["correlation"].drop_nulls()
    copies = pl.col("correlation").is_in(pageable.implode()) | named(calls, _BLOCKING_COPY)
    copies, syncs = copies.fill_null(False), named(calls, _SYNC)
    ends_copy = named(calls, "StreamSynchronize") & copies.shift(fill_value=False).over("thread")
    cause = pl.when(copies | ends_copy).then(_cause("copy")).when(syncs).then(_cause("sync"))
    return calls.with_columns(cause=cause).drop_nulls("cause")


def _layers(
    gaps: pl.DataFrame,
    mine: pl.Expr,
    calls: pl.DataFrame,
    blocking: pl.DataFrame,
    roles: pl.DataFrame,
    marks: pl.DataFrame,
) -> list[pl.DataFrame]:
    """Timed causes for the gaps that one thread ended. An earlier layer hides a later one."""
    # Older releases schedule on one thread and launch on another.
    schedulers = roles.filter(role="poll")["thread"].unique().implode()
    serving = roles.filter(mine | pl.col("thread").is_in(schedulers))
    own = roles.filter(mine | (pl.col("kind") == "overhead"))
    forward = union_of(
        pl.concat(
            rows.select("start_ns", "end_ns") for rows in (marks, own.filter(role="run_batch"))
        )
    )
    starts = np.r_[calls["start_ns"].to_numpy(), forward.starts]
    ends = np.r_[calls["end_ns"].to_numpy(), forward.starts + 1]
    stalls = forward.without(union(starts, ends, IN_STEP_PAUSE_NS))
    scheduling = serving.filter(pl.col("role").is_in(["poll", "broadcast", "scheduler"]))
    receiving = scheduling.filter(
        pl.col("name").str.contains("(recv_requests|gloo:broadcast)$"),
        pl.col("end_ns") - pl.col("start_ns") > LONG_RECEIVE_NS,
    )
    return [
        _layer(own.filter(role="profiler"), "profiler"),
        _layer(roles.filter(role="gc"), "gc"),
        _layer(own.filter(role="compile"), "compile"),
        _layer(calls.filter(named(calls, "(Module|Library)Load")), "compile"),
        blocking.select("start_ns", "end_ns", "cause", host="name"),
        _layer(_without_requests(gaps, serving).without(forward), "no_request"),
        _layer(serving.filter(role="grammar"), "grammar"),
        _layer(serving.filter(role="tokenizer"), "tokenizer"),
        _layer(stalls, "unknown"),
        _layer(forward, "launch"),
        _layer(receiving, "unknown"),
        _layer(serving.filter(role="other_stage"), "unknown"),
        _layer(scheduling, "scheduler"),
        _layer(union_of(calls, OUT_OF_STEP_PAUSE_NS), "launch"),
        _layer(_between_decodes(marks if calls.height else marks.clear()), "scheduler"),
    ]


def _layer(when: pl.DataFrame | Intervals, cause: str) -> pl.DataFrame:
    if isinstance(when, Intervals):
        name = {"launch": None, "no_request": WORDS("host.polling")}.get(cause, NOT_TRACED)
        when = pl.DataFrame({"start_ns": when.starts, "end_ns": when.ends})
        when = when.with_columns(name=_text(name))
    return when.select(
        "start_ns", "end_ns", cause=_cause(cause), host=pl.col("name").cast(pl.Categorical)
    )


def _without_requests(gaps: pl.DataFrame, serving: pl.DataFrame) -> Intervals:
    """In each gap, from the first to the last sign that the scheduler's loop ran empty."""
    polls = serving.filter(pl.col("role").is_in(list(IDLE_POLLS)))
    times = (polls["start_ns"] + (polls["end_ns"] - polls["start_ns"]) // 2).to_numpy()
    gap = covering(gaps["start_ns"].to_numpy(), gaps["end_ns"].to_numpy(), times)
    # The last poll is the one that found a batch.
    end = pl.when(role="no_request").then("end_ns").otherwise("start_ns")
    spins = (
        polls.with_columns(gap=pl.Series(gap), end_ns=end)
        .filter(pl.col("gap") >= 0)
        .filter(pl.len().over("gap", "role") >= pl.col("role").replace_strict(IDLE_POLLS))
        .group_by("gap")
        .agg(pl.col("start_ns").min(), pl.col("end_ns").max())
    )
    return union_of(spins)


def _between_decodes(marks: pl.DataFrame) -> Intervals:
    between = marks.select("phase", start_ns=pl.col("end_ns").shift(), end_ns="start_ns")
    return union_of(
        between.filter(
            pl.col("phase").is_in(["decode", "draft", "verify", "mixed"]),
            pl.col("end_ns") - pl.col("start_ns") <= BETWEEN_DECODES_NS,
        )
    )


def _painted(
    gaps: pl.DataFrame, layers: list[pl.DataFrame], blocking: pl.DataFrame
) -> pl.DataFrame:
    """Cut the gaps wherever a layer begins or ends, and give each piece its first layer."""
    cuts = edges(
        *(rows[edge].to_numpy() for rows in (gaps, *layers) for edge in ("start_ns", "end_ns"))
    )
    gap = _over(gaps, cuts[:-1])
    starts, ends, gap = cuts[:-1][gap >= 0], cuts[1:][gap >= 0], gap[gap >= 0]
    layers = [*layers, _layer(Intervals(cuts[:1], cuts[-1:]), "unknown")]
    row, offset = np.full(len(starts), -1), 0
    for layer in layers:
        unset = np.flatnonzero(row < 0)
        found = _over(layer, starts[unset])
        row[unset] = np.where(found >= 0, found + offset, -1)
        offset += layer.height
    # A blocking call empties the GPU's queue, so the wait for the next launch is its doing.
    drained = pl.Series(_over(blocking, gaps["start_ns"].to_numpy())[gap]).replace(-1, None)
    launching = pl.col("cause") == "launch"
    return pl.concat(layers)[row].select(
        start_ns=pl.Series(starts),
        end_ns=pl.Series(ends),
        cause=pl.coalesce(pl.when(launching).then(blocking["cause"].gather(drained)), "cause"),
        host=pl.coalesce("host", blocking["name"].gather(drained), gaps["call"].gather(gap)),
    )


def with_surroundings(
    pieces: pl.DataFrame,
    idle: Intervals,
    work: pl.DataFrame,
    spans: pl.DataFrame,
    calls: pl.DataFrame,
) -> pl.DataFrame:
    """With each piece's whole `gap`, the work `before` and `after` it, and the `span` around it."""
    gap = np.searchsorted(idle.ends, pieces["start_ns"].to_numpy(), side="right")
    by_end = work.select("end_ns", "short_name").sort("end_ns", maintain_order=True)
    before = np.searchsorted(by_end["end_ns"].to_numpy(), idle.starts, side="right") - 1
    after = np.searchsorted(work["start_ns"].to_numpy(), idle.ends).clip(max=work.height - 1)
    return pieces.with_columns(
        gap=pl.Series(gap),
        before=by_end["short_name"].gather(pl.Series(before[gap]).replace(-1, None)),
        after=work["short_name"].gather(after[gap]),
    ).join(_spans_around(idle, spans, calls), "gap", "left", maintain_order="left")


def _spans_around(idle: Intervals, spans: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """For each of the longest gaps, the innermost span that covers at least half of it."""
    order = np.argsort(idle.starts - idle.ends, kind="stable")[:LONGEST_GAPS]
    length = (pl.col("end_ns") - pl.col("start_ns")).alias("length")
    shortest = int((idle.ends - idle.starts)[order].min(initial=2**62))
    launchers = calls["thread"].unique().implode()
    candidates = pl.concat(
        rows.filter(length * 2 >= shortest, pl.col("thread").is_in(launchers)).select(
            "start_ns", "end_ns", "name"
        )
        for rows in (spans, calls)
    )
    found = []
    for gap in order.tolist():
        start, end = int(idle.starts[gap]), int(idle.ends[gap])
        overlap = pl.col("end_ns").clip(None, end) - pl.col("start_ns").clip(start, None)
        around = candidates.filter(overlap * 2 >= end - start).sort(length, "name")["name"]
        found += [(gap, around[0])] if len(around) else []
    return pl.DataFrame(found, {"gap": pl.Int64, "span": pl.Categorical()}, orient="row")


def _over(rows: pl.DataFrame, times: Times) -> Times:
    return covering(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy(), times)


def _cause(cause: str) -> pl.Expr:
    return pl.lit(cause, _CAUSE)


def _text(text: str | None) -> pl.Expr:
    return pl.lit(text, pl.String).cast(pl.Categorical)
