"""Servers of one pool, and ranks of one server, that do not share the work evenly."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

from polars import col

from audit_lib.model.ranges import Range
from audit_lib.roadmap import batching, captures
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Ledger
from audit_lib.roadmap.symptoms import lines
from audit_lib.roadmap.symptoms.symptom import Symptom, symptom

_SKEWED = 1.3  # The busiest one's load over the mean.
_BY_CHANCE = 2  # Standard deviations of a count, which random arrivals give.
_SLOWER = 1.3
_SAME_BATCH = 1.25
# With room to spare, ranks lose only the part of a step that follows their own requests.
_OWN_WORK = 0.35


def skew(loads: list[float]) -> float:
    """The share of the busiest one's load that the mean lacks, where chance cannot explain it."""
    most, mean = max(loads), statistics.mean(loads)
    uneven = most >= _SKEWED * mean and most - min(loads) >= _BY_CHANCE * math.sqrt(max(1, mean))
    return 1 - mean / most if uneven else 0


def strain(facts: Facts) -> dict[str, Any]:
    """The limit that the busiest one meets is the constraint, although the others have room."""
    limit = batching.limit_met(facts)
    if limit:
        return {"constraint": "kv_memory" if limit == "pool" else "admission"}
    return {"constraint": "prefill"} if facts.queued else {}


def skewed_routing(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    alike = [one for one in facts.workers if one.settings.gpus == facts.settings.gpus]
    if len(alike) < 2 or not facts.episode:
        return
    loads = [one.episode.whole if one.episode else None for one in alike]
    held = [load.in_flight if load else 0 for load in loads]
    work = [load.total_tokens if load else 0 for load in loads]
    busiest = alike[held.index(max(held))]
    # One that holds more requests but does no more work is slow, not favoured.
    favoured = work[held.index(max(held))] >= _SLOWER * min(work)
    idle = sum(not done for done in work)
    share = skew(held) or idle / len(alike) * (1 - busiest.activity.idle_share)
    if not (share and favoured and busiest.server):
        return
    figures = {
        "servers": len(alike),
        "idle": idle or None,
        "name": busiest.server.title,
        "most": max(held),
        "least": min(held),
        "queued": busiest.queued,
    }
    weight = facts.weight * share
    # Without a queue, even routing shortens the answers' times and makes no more tokens.
    span = Range(weight / 4, weight * 0.7, weight) if busiest.queued else None
    fields = strain(busiest) | {"span": span, "settle": captures.named("router")}
    yield symptom("skewed_routing", facts, weight, "medium", figures, **fields)


def slow_worker(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """A server whose steps take longer than those of another at no smaller a batch and context."""
    steps = [
        (one, step)
        for one in facts.workers
        if one.server and one.settings.gpus == facts.settings.gpus
        if (step := one.activity.usual_step(on_graph=True))
    ]
    slower = [
        (step.step_ms / fast.step_ms, one.server.title, one, step, fast)
        for one, step in steps
        for other, _ in steps
        for fast in other.activity.curve
        if one.server and other is not one and step.batch <= _SAME_BATCH * fast.batch
        if (one.activity.request_tokens or 0) <= _SAME_BATCH * (other.activity.request_tokens or 0)
    ]
    if not slower:
        return
    times, name, slow, step, fast = max(slower, key=lambda found: found[0])
    if times >= _SLOWER:
        figures = {"name": name, "ms": step.step_ms, "batch": step.batch}
        figures |= {"fast_ms": fast.step_ms, "fast_batch": fast.batch}
        weight = slow.weight * slow.activity.decode_share * (1 - 1 / times)
        fields = {"span": Range(weight / 2, weight, weight), "settle": captures.named("clocks")}
        yield symptom("slow_worker", facts, weight, "medium", figures, **fields)


def lost_to_uneven_ranks(facts: Facts, share: float, strained: bool) -> float:
    in_step = facts.settings.attn_dp > 1 and not strained
    return facts.weight * (1 - facts.activity.idle_share) * share * (_OWN_WORK if in_step else 1)


def uneven_ranks(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """A rank without requests prints nothing, so on one node a rank without lines was idle."""
    logged, server = lines.judged(facts, "rank", "in_flight", "busy_s", "queue"), facts.server
    if logged is None or server is None or server.ranks < 2:
        return
    held = (col("in_flight") * col("busy_s")).sum()
    ranks = logged.group_by("rank").agg(held=held, seconds=col("busy_s").sum())
    if not (seconds := max(ranks["seconds"])):
        return
    whole_log = bool(facts.settings.args) and facts.settings.nodes == 1 and ranks.height > 1
    silent = max(0, server.ranks - ranks.height) if whole_log else 0
    loads = [*(ranks["held"] / seconds), *[0.0] * silent]
    if not (share := skew(loads)):
        return
    met = strain(facts) if logged["queue"].min() == 0 else {}
    weight = lost_to_uneven_ranks(facts, share, bool(met))
    figures = {"most": max(loads), "least": min(loads), "ranks": len(loads), "queued": met}
    figures["silent"] = silent or None
    fields = met | {"span": Range(0, weight / 2, weight), "settle": captures.trace(facts)}
    yield symptom("uneven_ranks", facts, weight, "medium", figures, **fields)
