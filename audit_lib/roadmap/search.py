"""The roadmap as a search: every lever at its sensible values, alone and after the others."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from audit_lib.model import recipes
from audit_lib.model.deployment import PHASES, Deployment
from audit_lib.model.ranges import Range
from audit_lib.model.recipes import Edit
from audit_lib.model.settings import Role
from audit_lib.roadmap import latency, wording
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.levers import LEVERS, WORDS, WORTHWHILE, Case, Lever
from audit_lib.roadmap.levers.remedied import remedy_levers
from audit_lib.roadmap.moves import NOTHING, Move, State
from audit_lib.roadmap.results import Item, WontHelp
from audit_lib.roadmap.symptoms import Symptom

# A bolder value of a lever must save this much more than a cautious one to be preferred.
_BOLDER_BY = 0.02
# Below this the model sees no effect, which says nothing against a fix that a symptom names.
_UNSEEN = 0.02


@dataclass(frozen=True, eq=False)
class Choice:
    """A lever's best move in some state, its saving there, and the state that follows."""

    move: Move
    saving: Range | None
    state: State


@dataclass(frozen=True, eq=False)
class _Offer:
    case: Case
    lever: Lever
    name: str


class Search:
    """`facts` are those of the pool that decodes, and `binding` the symptom behind the verdict."""

    def __init__(
        self, facts: Facts, cases: Sequence[Case], start: State, binding: Symptom | None
    ) -> None:
        self.start, self._facts, self._binding = start, facts, binding
        self._offers: dict[str, _Offer] = {}
        self._chosen: dict[tuple[tuple[str, ...], str], Choice | WontHelp | None] = {}
        for case in cases:
            levers = {one.__name__: one for one in LEVERS} | remedy_levers(case)
            for name, lever in levers.items():
                self._add(_Offer(case, lever, name))

    def _add(self, offer: _Offer) -> None:
        """A prefill pool's item gets its own id when the decode pool has the same one."""
        found = self._best(offer, self.start)
        name = found.move.item.id if isinstance(found, Choice) else offer.name
        name = f"{name}_{offer.case.role}" if isinstance(self._alone(name), Choice) else name
        if name not in self._offers or isinstance(found, Choice):
            self._offers[name], self._chosen[(), name] = offer, found

    def refusals(self, advised: Collection[str]) -> list[WontHelp]:
        """A lever that is advised for one pool is refused for the other by that pool's name."""
        pulled, found = {self._offers[name].name for name in advised if name in self._offers}, []
        for name, offer in self._offers.items():
            if name not in advised and isinstance(one := self._alone(name), WontHelp):
                of_pool = replace(one, change=f"{one.change} ({offer.case.role} server)")
                found.append(of_pool if offer.name in pulled else one)
        return found

    def tried(self) -> Iterator[tuple[str, Choice, bool, str]]:
        """Every value of each lever, alone: whether it was chosen, and any objection to it."""
        for name, offer in self._offers.items():
            alone = self._alone(name)
            for move in offer.lever(offer.case, self.start):
                if isinstance(move, Move) and (after := self.start.after(move)).fits:
                    saving = after.saving_since(self.start) if move.priced else None
                    chosen = isinstance(alone, Choice) and alone.move.item == move.item
                    why = latency.objection(self._facts, self.start, after) if saving else ""
                    yield name, Choice(move, saving, after), chosen, why

    def _alone(self, name: str) -> Choice | WontHelp | None:
        return self._chosen.get(((), name))

    def _best(self, offer: _Offer, state: State) -> Choice | WontHelp | None:
        """The most cautious move that comes close to the best, or why none will do."""
        priced: list[Choice] = []
        unpriced: list[Choice] = []
        against: list[WontHelp] = []
        for move in offer.lever(offer.case, state):
            if isinstance(move, WontHelp):
                against.append(move)
                continue
            after = state.after(move)
            saving = after.saving_since(state) if move.priced else None
            if saving is None:
                unpriced += [Choice(move, None, state)] if after.fits else []
            elif saving.expected > 0 and (why := latency.objection(self._facts, self.start, after)):
                against += [WontHelp(move.item.title, why)] * (saving.expected >= WORTHWHILE)
            else:
                priced.append(Choice(move, saving, after))
        named = offer.case.points_to(offer.name)
        first_fix = named is not None and named.fix[0] == offer.name
        if priced:
            most = max(_expected(one) for one in priced)
            choice = next(one for one in priced if _expected(one) >= most - _BOLDER_BY)
            if most >= WORTHWHILE:
                return next(o for o in priced if _expected(o) >= max(WORTHWHILE, most - _BOLDER_BY))
            if named is self._binding is not None and most >= _UNSEEN and not against:
                return choice
            remedied = offer.name not in WORDS or first_fix
            if remedied and abs(most) < _UNSEEN and not (against or state.moves):
                return Choice(choice.move, None, state)
            if not against and (named or "refused" in WORDS.get(offer.name, {})):
                return wording.too_small(choice.move.item, most)
            return next(iter(against), None)
        # Without a price, a fix needs a fault behind it: a large share of the time is not enough.
        called_for = named and (named.standing != "share" or (first_fix and named is self._binding))
        warranted = [one for one in unpriced if one.move.warranted or called_for]
        return warranted[0] if warranted and not against else next(iter(against), None)

    def _in_turn(self, made: tuple[str, ...], name: str) -> Choice | None:
        """The lever's move once the levers `made` have been pulled, if it still has one."""
        if (made, name) not in self._chosen:
            alone, state = self._alone(name), self._state(made)
            if isinstance(alone, Choice) and alone.saving is None:
                found: Choice | WontHelp | None = replace(alone, state=state)
            else:
                found = self._best(self._offers[name], state)
                saving = found.saving if isinstance(found, Choice) else None
                # One that pays only after others rests on two predictions, so it must be sure.
                found = found if saving and (isinstance(alone, Choice) or saving.low > 0) else None
            clashes = isinstance(found, Choice) and self._undoes(made, found.move.item)
            self._chosen[made, name] = None if clashes else found
        found = self._chosen[made, name]
        return found if isinstance(found, Choice) else None

    def _undoes(self, made: tuple[str, ...], item: Item) -> bool:
        own = WORDS.get(item.id, {}).get("settings")
        for other in (choice.move.item for _, choice in self._series(made) if choice):
            same = own and own == WORDS.get(other.id, {}).get("settings")
            if other.role == item.role and (same or set(item.remove_flags) & set(other.set_flags)):
                return True
        return False

    def _series(self, names: Sequence[str]) -> Iterator[tuple[str, Choice | None]]:
        made: tuple[str, ...] = ()
        for name in names:
            choice = self._in_turn(made, name)
            made += (name,) if choice else ()
            yield name, choice

    def _state(self, names: Sequence[str]) -> State:
        return [self.start, *(choice.state for _, choice in self._series(names) if choice)][-1]

    def order(self, barred: Collection[str] = ()) -> tuple[str, ...]:
        """What relieves the binding symptom, then the largest sure saving, then alternatives."""
        made: tuple[str, ...] = ()
        left = [name for name in self._offers if name not in barred and self._of_use(name)]
        while choices := {n: move for n in left if (move := self._in_turn(made, n))}:
            name = min(choices, key=lambda name: self._rank(name, choices[name]))
            made += (name,)
            left.remove(name)
        alone = {name: one for name in left if isinstance(one := self._alone(name), Choice)}
        return *made, *sorted(alone, key=lambda name: self._rank(name, alone[name]))

    def _of_use(self, name: str) -> bool:
        """Another engine takes no SGLang flags, and a lone server that waits for requests gains
        nothing from being faster."""
        facts, offer, alone = self._facts, self._offers[name], self._alone(name)
        if not facts.settings.args and facts.scrape and facts.scrape.engine != "sglang":
            item = alone.move.item if isinstance(alone, Choice) else None
            if item is None or item.set_flags or item.remove_flags:
                return False
        fixed = facts.point and (
            facts.point.origin in ("log", "metrics") or facts.point.request_rate
        )
        waits = self._binding and self._binding.name in ("underloaded", "quiet_hours")
        if not (fixed and waits) or facts.fleet:
            return True
        constraint = WORDS.get(offer.name, {}).get("constraint", "host")
        return constraint in ("underload", "host") or offer.name in ("fewer_gpus", "pd_ratio")

    def _rank(self, name: str, choice: Choice) -> tuple[object, ...]:
        offer, item, saving = self._offers[name], choice.move.item, choice.saving
        fixes = self._binding.fix if self._binding else ()
        names_it = self._binding is not None and offer.name in fixes
        shown = offer.case.points_to(offer.name) or offer.case.shows(
            *WORDS.get(offer.name, {}).get("symptoms", ())
        )
        relieves = shown is not None and shown.constraint == offer.case.binding
        # A saving, then a fix with no price, then a small saving that may well be a loss.
        waits = 2 * (saving.low < 0 and saving.expected < 2 * WORTHWHILE) if saving else 1
        if self._binding and self._binding.standing != "share" and offer.name in fixes[:1]:
            waits = 0
        sure, expected = (max(0, saving.low), saving.expected) if saving else (1, 0)
        return not names_it, not relieves, waits, item.lossy, -sure, -expected

    def items(self, names: Sequence[str]) -> list[Item]:
        """The levers in this order. Each saving is the share of today's cost that it adds."""
        found: list[Item] = []
        left, before = 1.0, self.start
        for name, choice in self._series([name for name in names if name in self._offers]):
            alone = self._alone(name)
            alone = alone if isinstance(alone, Choice) else None
            if (shown := alone or choice) is None:
                continue
            after = (choice or shown).state
            item = wording.described(self._facts, self.start, shown.move, after, shown.saving)
            item = replace(item, id=name, saving_alone=alone.saving if alone else None)
            if choice is None:
                rival = self._rival(name, found)
                item = replace(item, saving=item.saving_alone and NOTHING, instead_of=rival)
            elif choice.saving:
                item = wording.in_turn(item, choice.move.item, before, needs_others=alone is None)
                item = replace(item, saving=choice.saving.times(left))
                left, before = left * (1 - choice.saving.expected), choice.state
            found.append(item)
        return found

    def _rival(self, name: str, above: Sequence[Item]) -> str | None:
        """The first item after which the lever no longer pays."""
        made: tuple[str, ...] = ()
        for item in (one for one in above if not one.instead_of):
            made += (item.id,)
            if self._in_turn(made, name) is None:
                return item.id
        return None

    def together(self, names: Sequence[str]) -> Range | None:
        """What the levers save together. None when none of them is priced."""
        state = self._state([name for name in names if name in self._offers])
        return state.saving_since(self.start) if state.moves else None

    def outside(self, names: Sequence[str]) -> tuple[str, ...]:
        """How the deployment with these levers lies outside what the model was checked on."""
        state = self._state([name for name in names if name in self._offers])
        after = state.prediction if state.moves else None
        return after.outside if after and after.terms_known else ()

    def moves(self, names: Sequence[str]) -> list[Move]:
        known = [name for name in names if name in self._offers]
        return [choice.move for _, choice in self._series(known) if choice]

    def launched(self, names: Sequence[str]) -> Deployment:
        """Today's deployment with the flags of these levers, made fit to start."""
        deployment = self.start.deployment
        for move in self.moves(names):
            edit = (move.item.set_flags, move.item.remove_flags, move.item.set_env)
            roles: tuple[Role, ...] = PHASES if move.both_pools else (move.item.role,)
            for role in roles if any(edit) else ():
                deployment = deployment.edited(*edit, role=role)
                if isinstance(mended := recipes.valid(deployment, role), Edit):
                    deployment = mended.applied(deployment)
        return deployment


def _expected(choice: Choice) -> float:
    return choice.saving.expected if choice.saving else 0
