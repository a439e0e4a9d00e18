"""The sentences that follow from a move's price: its basis, its latency and its way back."""

from dataclasses import replace

from audit_lib.model.flags import flag_words, flags_of
from audit_lib.model.ranges import Range
from audit_lib.model.shell import shell_command
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.latency import latency_words
from audit_lib.roadmap.levers import WORDS, WORTHWHILE
from audit_lib.roadmap.moves import Move, State
from audit_lib.roadmap.results import ADVICE, Item, WontHelp

_FROM_LOGS = ("activity", "step_time", "wall_time")


def described(facts: Facts, start: State, move: Move, after: State, saving: Range | None) -> Item:
    """`after` is the state once this change, and those above it, are made."""
    item = move.item
    flagged = bool(item.set_flags or item.remove_flags or item.set_env)
    item = replace(
        item,
        automatic=item.automatic and flagged,
        rollback=item.rollback or rollback(start, item),
        latency=item.latency or ADVICE("latency.unknown"),
    )
    if item.exhibit in _FROM_LOGS and facts.episode is None:
        item = replace(item, exhibit="points" if facts.point else "counters")
        if facts.timeline and not (facts.point or facts.scrape):
            item = replace(item, step="timeline", exhibit="phases")
    if saving is None:
        return replace(item, assumes="")
    if move.known:
        return replace(item, basis="modelled", formula=ADVICE("basis.direct"))
    basis = ADVICE("basis.calibrated" if start.calibration else "basis.uncalibrated")
    resized = move.deployment.gpus != start.deployment.gpus
    return replace(
        item,
        basis="modelled",
        formula=" ".join([basis, *(after.prediction.outside if after.prediction else ())]),
        inputs=_inputs(facts, start, after),
        latency=latency_words(facts, start, after) or item.latency,
        gpus=after.deployment.gpus if resized else None,
    )


def _inputs(facts: Facts, start: State, after: State) -> dict[str, float]:
    now, then = start.prediction, after.prediction
    if not (now and then):
        return {}
    if facts.point and facts.point.tokens == "input":
        return {
            "prompt tokens/s today": now.input_tokens_per_s,
            "prompt tokens/s afterwards": then.input_tokens_per_s,
        }
    ranks = {
        f"DP attention ranks {when}": one.deployment.main.settings.attn_dp
        for when, one in (("today", now), ("afterwards", then))
    }
    return {
        **(ranks if len(set(ranks.values())) > 1 else {}),
        "batch today": now.batch,
        "batch afterwards": then.batch,
        "decode step today, ms": now.step_ms,
        "decode step afterwards, ms": then.step_ms,
        "output tokens/s today": now.output_tokens_per_s,
        "output tokens/s afterwards": then.output_tokens_per_s,
    }


def rollback(start: State, item: Item) -> str:
    settings = start.deployment.workers(item.role).settings
    typed = flags_of(settings.args)
    before = {flag: typed.get(flag) for flag in item.set_flags}
    before |= {flag: typed.get(flag, True) for flag in item.remove_flags}
    restored = flag_words({flag: value for flag, value in before.items() if value})
    restored += [f"{name}={settings.env[name]}" for name in item.set_env if name in settings.env]
    dropped = [flag for flag, value in before.items() if not value]
    dropped += [name for name in item.set_env if name not in settings.env]
    ways = [
        f"{way} {' '.join(words)}"
        for way, words in (("with", restored), ("without", dropped))
        if words
    ]
    return ADVICE("rollback.restart", ways=", and ".join(ways)) if ways else ADVICE("rollback.undo")


def flag_text(item: Item) -> str:
    added = shell_command(flag_words(item.set_flags), item.set_env)
    return "; ".join(filter(None, [added, *(f"remove {flag}" for flag in item.remove_flags)]))


def in_turn(item: Item, later: Item, before: State, needs_others: bool) -> Item:
    """`later` is the same change as it is made on `before`, the state that those above it leave."""
    if needs_others:
        return replace(item, action=f"{item.action} {ADVICE('order.needs_others')}")
    later = replace(later, rollback=later.rollback or rollback(before, later))
    if flag_text(later) == flag_text(item):
        return item
    instead = ADVICE("order.other_flags", flags=flag_text(later) or ADVICE("order.no_flags"))
    return replace(item, action=f"{item.action} {instead}", in_turn=later)


def too_small(item: Item, saving: float) -> WontHelp:
    change = WORDS.get(item.id, {}).get("refused") or item.title
    why = "refused.loss" if saving <= -WORTHWHILE else "refused.small"
    return WontHelp(change, ADVICE(why, loss=-saving, least=WORTHWHILE))


def no_change(facts: Facts, start: State) -> str:
    """Why a roadmap is empty."""
    if start.workload is None:
        return ADVICE("empty.no_load")
    needed = {
        ADVICE("empty.command"): facts.settings.args,
        ADVICE("empty.config"): start.deployment.model,
        ADVICE("empty.gpu"): facts.measured.setup.gpu_name,
    }
    missing = [name for name, given in needed.items() if not given]
    return ADVICE("empty.lacking", missing=missing) or ADVICE("empty.none", least=WORTHWHILE)
