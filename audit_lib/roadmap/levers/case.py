"""What a lever looks at, and how it words a change."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from audit_lib.model import recipes, rules
from audit_lib.model.deployment import Deployment, Phase, Term
from audit_lib.model.ranges import Range
from audit_lib.model.recipes import Edit, Refused
from audit_lib.model.settings import Role, ServerSettings
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.moves import Move, State
from audit_lib.roadmap.results import ADVICE, Constraint, Item, Ledger, WontHelp
from audit_lib.roadmap.symptoms import MATERIAL, Symptom
from audit_lib.units import number, percent
from audit_lib.words import Words

WORDS: Mapping[str, Mapping[str, Any]] = Words(__file__, "levers.toml").tables
WORTHWHILE = 0.05
"""A change is advised when it is expected to save this share of the cost."""
_SLIGHT = 0.02
_SENTENCES = ("title", "action", "evidence", "latency", "risk", "verify", "rollback")

Advice = Iterable[Move | WontHelp]
Lever = Callable[["Case", State], Advice]


@dataclass(frozen=True, eq=False)
class Case:
    """One pool. `ledger` is the whole deployment's, and `binding` the verdict's constraint."""

    facts: Facts
    ledger: Ledger
    symptoms: Mapping[str, Symptom]
    binding: Constraint

    @property
    def role(self) -> Role:
        return self.facts.role

    @property
    def known(self) -> bool:
        """Whether the launch settings are known, so that a lever can tell what is already on."""
        return bool(self.facts.settings.args)

    @property
    def prefill_only(self) -> bool:
        """A prefill pool, or a benchmark whose answers are too short for decode to matter."""
        point = self.facts.point
        short = self.role == "unified" and point is not None and point.tokens == "input"
        return self.role == "prefill" or short

    def shows(self, *names: str, least: float = MATERIAL) -> Symptom | None:
        """The first of these symptoms that is material."""
        found = (self.symptoms.get(name) for name in names)
        return next((one for one in found if one and one.weight >= least), None)

    def points_to(self, lever: str) -> Symptom | None:
        """The heaviest symptom that names the lever as its fix, unless it is known to be slight."""
        naming = [
            one
            for one in self.symptoms.values()
            if lever in one.fix and (one.material or not 0 < one.weight < _SLIGHT)
        ]
        return max(naming, key=lambda one: one.weight, default=None)

    def running(self, state: State) -> ServerSettings:
        """The pool's settings as its server would report them."""
        d = state.deployment
        return rules.resolve(d.workers(self.role).settings, d.release, d.gpu, d.model)

    def removes(self, lever: str) -> Range:
        """The assumed share of the affected time that a lever removes."""
        return self.assumed(lever.partition(".")[0], Range(*_words(lever)["removes"]))

    def assumed(self, item_id: str, usual: Range) -> Range:
        own = self.facts.measured.variant.assume.get(item_id)
        return usual if own is None else Range(own, own, own)

    def refusal(self, lever: str, reason: str, **values: object) -> WontHelp:
        words = _words(lever)
        return WontHelp(words["refused"], words[reason].format(**values))

    def offer(
        self, lever: str, state: State, change: Edit | Refused | Deployment | None, **values: object
    ) -> Advice:
        """The move for a change, or why SGLang would refuse it."""
        if not isinstance(change, Refused):
            yield self.move(lever, state, change, **values)
        elif not change.already and self.points_to(lever.partition(".")[0]):
            words = _words(lever)
            yield WontHelp(words.get("refused") or words["title"].format(**values), change.why)

    def move(
        self, lever: str, state: State, change: Edit | Deployment | None, **values: object
    ) -> Move:
        """`lever` names its words in levers.toml. Without a `change` it needs no flag."""
        after = change.applied(state.deployment) if isinstance(change, Edit) else change
        after = after or state.deployment
        edit = recipes.between(state.deployment, after, self.role)
        notes = change.notes if isinstance(change, Edit) else ()
        item = worded(lever, **self._usual_values(state) | values)
        symptom = self.points_to(item.id) or self.shows(*_words(lever).get("symptoms", ()))
        item = replace(
            item,
            action=" ".join([item.action, *notes]),
            evidence=symptom.reason if symptom and symptom.reason else item.evidence,
            role=self.role,
            set_flags=dict(edit.set_flags),
            remove_flags=tuple(edit.remove_flags),
            set_env=dict(edit.set_env),
        )
        return Move(item, after)

    def _usual_values(self, state: State) -> dict[str, object]:
        now, activity = state.prediction, self.facts.activity
        shares = {"prefill": activity.prefill_share, "decode": activity.decode_share}
        if now and not activity.timed:
            shares = {phase: phase_share(state, phase) for phase in ("prefill", "decode")}
        batch = activity.batch or (now and now.batch)
        return {phase: percent(share) for phase, share in shares.items()} | {
            "batch": number(max(1, round(batch or 1))),
            "each": self.facts.each,
            "role": self.role,
        }


def _words(lever: str) -> Mapping[str, Any]:
    name, _, situation = lever.partition(".")
    return {**WORDS[name], **WORDS[name].get(situation, {})}


def worded(lever: str, **values: object) -> Item:
    words = _words(lever)
    step, exhibit = words["shown_in"]
    fields = {key: words[key] for key in ("effort", "lossy", "automatic") if key in words}
    fields |= {key: words.get(key, "").format(**values) for key in _SENTENCES}
    return Item(
        id=lever.partition(".")[0],
        constraint=words["constraint"],
        step=step,
        exhibit=exhibit,
        **fields,
    )


def phase_share(state: State, phase: str) -> float:
    shares = state.prediction.shares if state.prediction else {}
    return sum(share for (its, _), share in shares.items() if its == phase)


def shortened(
    state: State, phase: Phase, term: Term, share: Range
) -> dict[tuple[Phase, Term], Range]:
    """Cuts that take this share off a phase: from one term, or from all if it is too small."""
    shares = state.prediction.shares if state.prediction else {}
    whole = phase_share(state, phase)
    if whole and (held := shares.get((phase, term), 0) / whole) > share.high:
        return {(phase, term): share.times(1 / held)}
    return {key: share for key in shares if key[0] == phase}


def assumption(share: Range, what: str) -> str:
    amount = " to ".join(dict.fromkeys(percent(bound) for bound in (share.low, share.high)))
    return ADVICE("basis.assumes", amount=amount, what=what)
