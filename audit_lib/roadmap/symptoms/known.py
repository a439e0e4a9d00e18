"""Faults that need no measurement: the server's own words, and settings known to be slow."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from polars import col

from audit_lib.evidence.server_log import Notice
from audit_lib.evidence.server_log.notices import KINDS
from audit_lib.model.deployment import PHASES
from audit_lib.model.ranges import Range
from audit_lib.roadmap import captures, traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Ledger, Level
from audit_lib.roadmap.symptoms import expected
from audit_lib.roadmap.symptoms.conditions import applies, circumstances, notices
from audit_lib.roadmap.symptoms.symptom import MATERIAL, NOTICEABLE, Symptom, symptom
from audit_lib.words import Words, say_all

SLOW_SETTINGS = Words(__file__, "slow_settings.toml").tables


def stated_faults(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    for kind in notices(facts):
        row = KINDS[kind]
        if "fix" in row and not row.get("pause") and applies(row, circumstances(facts)):
            yield _known(kind, row, facts, ledger, logged=True)


def slow_settings(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    for name, row in SLOW_SETTINGS.items() if facts.settings.args else ():
        if applies(row, circumstances(facts)):
            yield _known(name, row, facts, ledger, logged=False)


def _known(
    name: str, row: Mapping[str, Any], facts: Facts, ledger: Ledger, logged: bool
) -> Symptom:
    """Its weight follows from the share of the time that it slows, and the assumed slowdown."""
    figures = {"meaning": say_all(row["meaning"], circumstances(facts)), "logged": logged}
    fields: dict[str, Any] = {
        "name": name,
        "constraint": row.get("constraint", "unknown"),
        "fix": (row["fix"],),
        "part_of": tuple(row.get("part_of", ())),
        "stated": True,
    }
    if "slows" not in row:
        return symptom("known", facts, 0, "low", figures, **fields)
    slows = Range(*row["slows"])
    phases = [one for one in PHASES if one in facts.phases and row.get("phase", one) == one]
    losses = {one: expected.lost(facts, ledger, one, row["terms"], slows) for one in phases}
    traces = any(traced.parts_of(facts, one) for one in phases)
    # A measured shortfall bears the fault out, as far as the fault can account for it.
    short = None if traces else expected.shortfall(facts, ledger, phases)
    if short and (loss := losses[short.phase]).high >= MATERIAL:
        losses[short.phase] = loss._replace(expected=max(loss[1], min(loss.high, short.weight)))
        figures |= {**short.figures, "borne_out": True}
    span = Range(*(sum(loss[bound] for loss in losses.values()) for bound in range(3)))
    weight = span.expected if ledger.parts else 0
    figures |= {"least": slows.low, "most": slows.high, "slowed": _slowed(row)}
    # With a trace, the fix is priced from the traced time, and a second figure would differ.
    figures["share"] = weight if weight >= NOTICEABLE and not traces else None
    if traces and "draft" not in row["terms"]:
        fields["terms"] = tuple((phase, term) for phase in phases for term in row["terms"])
        fields["excess"] = Range(*(1 - 1 / times for times in slows))
    in_prefill = losses["prefill"].expected if "prefill" in losses and weight else 0
    sure = weight >= MATERIAL and (span.low >= MATERIAL or short is not None)
    network = row["constraint"] == "communication" and circumstances(facts)["spans_nodes"]
    fields |= {
        "span": span if span.expected else None,
        "in_prefill": in_prefill,
        "standing": "fault" if sure else "suspect",
        "part_of": (*fields["part_of"], *["prefill_heavy"] * (in_prefill >= NOTICEABLE)),
        "settle": captures.named("network") if network else captures.trace(facts),
    }
    return symptom("known", facts, weight, "medium" if sure else "low", figures, **fields)


def _slowed(row: Mapping[str, Any]) -> list[str]:
    return [expected.TERM_NAMES[term] for term in row["terms"]]


def pauses(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    for kind, notice in notices(facts).items():
        row = KINDS[kind]
        if not (row.get("pause") and (found := _paused(facts, notice))):
            continue
        events, seconds, share, stated = found
        cold = facts.episode is not None and facts.episode.kind == "cold"
        figures = {"meaning": row["meaning"], "events": events, "seconds": seconds}
        figures |= {"share": share, "stated": stated, "cold": cold}
        weight = facts.weight * share
        fields = {
            "name": kind,
            "constraint": row["constraint"],
            "fix": (row["fix"],),
            "span": Range(weight if stated else weight / 2, weight, weight),
        }
        level: Level = "high" if stated else "medium"
        if share >= NOTICEABLE / 2:
            yield symptom("pause", facts, weight, level, figures, **fields)


def _paused(facts: Facts, notice: Notice) -> tuple[int, float, float, bool] | None:
    """The events under load, their seconds and share, and whether the lines stated the seconds.

    Otherwise an event lasted as long as the silence around it, less the usual time between lines.
    """
    if not (facts.server and facts.episode) or len(facts.server.accounted) < 2:
        return None
    load, lines = (
        facts.episode.whole,
        facts.server.lines.select(
            "time_s", working=~col("decode") | (col("running") + col("queue") > 0)
        ),
    )
    by_time = lines.collect().sort("time_s", maintain_order=True)
    times, in_hand = by_time["time_s"].to_numpy(), by_time["working"]
    usual = float(np.quantile(np.diff(times), 0.9))
    stated: list[float] = []
    silences: dict[int, float] = {}
    start_s, end_s = load.start_s, load.end_s
    for time_s, seconds in notice.events:
        after = 0 if time_s is None else int(np.searchsorted(times, time_s, "right"))
        if not (0 < after < len(times) and in_hand[after - 1]):
            continue
        if times[after] < load.start_s or times[after - 1] > load.end_s:
            continue
        start_s, end_s = min(start_s, times[after - 1]), max(end_s, times[after])
        if seconds is None:
            silences[after] = max(0, times[after] - times[after - 1] - usual)
        else:
            stated.append(seconds)
    lost = float(sum(stated) + sum(silences.values()))
    if not lost:
        return None
    return len(stated) + len(silences), lost, min(1, lost / float(end_s - start_s)), not silences
