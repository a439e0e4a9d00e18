"""What /metrics or a production history shows of several schedulers, where no log does."""

import statistics
from collections.abc import Iterator

from polars import col

from audit_lib.model.settings import Role
from audit_lib.roadmap import batching, captures
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Ledger, Level
from audit_lib.roadmap.symptoms import workers
from audit_lib.roadmap.symptoms.symptom import Symptom, symptom

_ALL_THE_TIME = 0.9  # A server that was up only at some hours saw other traffic.
_FEW_SCRAPES = 3


def _role(facts: Facts) -> Role:
    return facts.scrape.role if facts.scrape else facts.role


def _held(facts: Facts, role: Role) -> list[list[float]]:
    """For each server of that role, the mean requests that each of its ranks runs or queues."""
    if history := facts.measured.history:
        steady = history.workers.filter(col("seconds") >= _ALL_THE_TIME * col("seconds").max())
        held = col("running") + col("queue").fill_null(0)
        servers = steady.filter(col("role") == role, col("running").is_not_null())
        return servers.group_by("server", maintain_order=True).agg(held=held)["held"].to_list()
    scrape = facts.scrape
    return [list(scrape.held_by_rank)] if scrape and scrape.held_by_rank else []


def uneven_schedulers(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    servers = [] if facts.episode else _held(facts, _role(facts))
    if not servers:
        return
    lone = (
        not facts.measured.history and facts.scrape and facts.scrape.loaded_scrapes < _FEW_SCRAPES
    )
    level: Level = "low" if lone else "medium"
    totals, ranks = [sum(one) for one in servers], max(servers, key=workers.skew)
    if share := workers.skew(totals):
        figures = {"servers": len(totals), "name": "the busiest server", "most": max(totals)}
        figures |= {"least": min(totals), "idle": sum(not one for one in totals) or None}
        fields = workers.strain(facts) | {"settle": captures.named("router")}
        yield symptom("skewed_routing", facts, share, level, figures, **fields)
    if share := workers.skew(ranks):
        figures = {"ranks": len(ranks), "most": max(ranks), "least": min(ranks), "lone": lone}
        weight = workers.lost_to_uneven_ranks(facts, share, strained=facts.queued)
        fields = workers.strain(facts) | {"settle": captures.named("server_log")}
        yield symptom("uneven_ranks", facts, weight, level, figures, **fields)


def waiting_for_prefill(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """The prefill pool has a standing queue, and nothing of its own holds the decode pool back."""
    if _role(facts) != "decode" or facts.episode or batching.limit_met(facts):
        return
    if history := facts.measured.history:
        queues = history.workers.filter(role="prefill")["queue"].drop_nulls().to_list()
    else:
        scrapes = (one for one in facts.measured.serving.scrapes if one.role == "prefill")
        queues = [one.queue for one in scrapes if one.queue for _ in range(one.schedulers)]
    running = sum(map(sum, _held(facts, "decode")))
    if queues and statistics.mean(queues) >= 1:
        figures = {"queued": sum(queues), "running": running}
        weight, settle = sum(queues) / (sum(queues) + running), captures.named("both_pools")
        yield symptom("prefill_pool_bound", facts, weight, "medium", figures, settle=settle)
