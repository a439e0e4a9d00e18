"""Sentences on what a history leaves in doubt, and on what happened in it."""

from collections.abc import Iterator
from datetime import UTC, datetime

import polars as pl
from polars import col

from audit_lib.measure.history.amounts import HOUR_S, Amounts
from audit_lib.measure.history.held import STRAINED
from audit_lib.measure.history.result import History
from audit_lib.measure.history.streams import WORDS
from audit_lib.measure.serving.counters import over
from audit_lib.units import number, percent

_MUCH_UNSEEN = 0.1
_OFTEN = 0.02
_CHANGED = 0.1
_IDLE, _UNEVEN = 0.1, 1.5


def moment(history: History, time_s: float) -> str:
    """'2026-06-01 14:00 UTC'. An export's local clock has no zone to name."""
    text = f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d %H:%M}"
    return f"{text} UTC" if history.zoned else text


def length(seconds: float) -> str:
    units = (("days", 24 * HOUR_S), ("hours", HOUR_S), ("minutes", 60), ("seconds", 1))
    unit, size = next((one for one in units if seconds >= 2 * one[1]), units[-1])
    return f"{round(seconds / size, 1):g} {unit}"


def doubts(history: History, amounts: Amounts) -> Iterator[str]:
    seen_s, unseen_s = float(amounts.periods["seconds"].sum()), _unseen_s(history)
    if history.shift:
        yield shift_sentence(history)
    if unseen_s > _MUCH_UNSEEN * (seen_s + unseen_s):
        yield WORDS("doubts.gaps", share=unseen_s / (seen_s + unseen_s))
    if amounts.step_s > 1.5 * HOUR_S:
        yield WORDS("doubts.sparse", step=length(amounts.step_s))
    if history.overall.output_tokens is None and not history.doubts:
        yield WORDS("doubts.no_output")
    yield from _waiting_elsewhere(history)
    servers = history.periods["servers"]
    if not history.size.copies and (servers < history.size.servers - 0.5).sum() > len(servers) / 10:
        yield WORDS("doubts.scaled", most=history.size.servers, mean=servers.mean())


def notes(history: History) -> Iterator[str]:
    kinds = dict(history.events["kind"].value_counts().rows())
    unseen_s = _unseen_s(history)
    if said := WORDS("events", **kinds, missing=length(unseen_s) if unseen_s else None):
        yield said
    yield from _uneven(history.workers.filter(col("role") != "prefill", col("running") >= 0))


def _waiting_elsewhere(history: History) -> Iterator[str]:
    """Other traffic, such as long prompts, may strain the servers at a lower output."""
    judged = history.periods.filter(col("period") >= history.overall.start_s)
    strained = judged.filter(STRAINED).sort("queue", descending=True)
    elsewhere = history.busiest.start_s not in strained["period"]
    if elsewhere and len(strained) >= max(2, _OFTEN * len(judged)):
        when, share = moment(history, strained["period"][0]), len(strained) / len(judged)
        yield WORDS("doubts.elsewhere", share=share, when=when, period=history.period)


def _unseen_s(history: History) -> float:
    return float(history.events.filter(kind="gap")["seconds"].sum())


def _uneven(workers: pl.DataFrame) -> Iterator[str]:
    """Servers that were up only at some hours saw other traffic, and are not compared."""
    workers = workers.filter(col("seconds") >= 0.9 * col("seconds").max()).sort("running")
    if len(workers) < 2:
        return
    least, most = workers.row(0, named=True), workers.row(-1, named=True)
    if most["running"] >= max(_UNEVEN * least["running"], least["running"] + 2):
        ranked = workers["rank"].n_unique() > 1
        names = [WORDS.first("worker", ranked=ranked, **one) for one in (least, most)]
        key = "idle" if least["running"] < _IDLE * most["running"] else "uneven"
        yield WORDS(key, least=names[0], most=names[1], few=least["running"], many=most["running"])


def shift_sentence(history: History) -> str:
    """The step, and what else changed with it."""
    if history.shift is None:
        return ""
    start_s, ratio = history.shift.start_s, history.shift.ratio
    traits = {
        "servers": col("servers").mean(),
        "demand": col("output_tokens_per_s").mean(),
        "prompts": over(col("prompt_tokens").sum(), col("output_tokens").sum()),
        "cache_hit": col("cache_hit_share").mean(),
        "accept_length": col("accept_length").mean(),
    }
    if history.shift.what == "speed":
        del traits["demand"]
    # Whole days on either side, so that the daily swing cancels.
    reach_s = min(start_s - history.periods["period"][0], history.periods["period"][-1] - start_s)
    reach_s = (reach_s + HOUR_S) // (24 * HOUR_S) * 24 * HOUR_S
    near = history.periods.filter(
        col("period").is_between(start_s - reach_s, start_s + reach_s, "left")
    )
    sides = near.group_by(after=col("period") >= start_s).agg(**traits).sort("after")
    changes = []
    for name in traits:
        before, after = sides[name]
        if None not in (before, after) and abs(after - before) > _CHANGED * max(before, after):
            show = percent if name == "cache_hit" else number
            changes.append(WORDS(f"changes.{name}", before=show(before), after=show(after)))
    since = (col("time").dt.epoch("s") - start_s).abs() <= 2 * HOUR_S
    restarted = history.events.filter(col("kind").is_in(["restart", "start"]), since)
    return WORDS(
        "shift",
        when=moment(history, start_s),
        **{history.shift.what: True},
        way="rose" if ratio > 1 else "fell",
        by=abs(ratio - 1),
        changes=changes,
        restarted=len(restarted),
    )
