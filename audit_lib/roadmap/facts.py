"""Everything that the rules may know about one pool of servers at one point."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from audit_lib.measure.loads import Worker
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import Point
from audit_lib.measure.serving import Load
from audit_lib.model.pool import Logged, Pool
from audit_lib.model.releases import Release, infer_release
from audit_lib.model.settings import ServerSettings
from audit_lib.roadmap.results import Phase

if TYPE_CHECKING:
    from audit_lib.measure.timeline import Timeline

_PLATEAU = 0.9
_OFTEN = 0.2


@dataclass(frozen=True, eq=False, kw_only=True)
class Facts(Worker):
    """A pool, by its busiest server and with the whole pool's `weight`; or one of its `workers`.

    `beyond` are heavier loads that gave no more throughput: they show what stops cost falling.
    Production traffic is judged at its busiest; `logged_point` is then that of all its hours.
    """

    measured: Measurements
    release: Release
    point: Point | None
    sweep: tuple[Point, ...] = ()
    beyond: tuple[Point, ...] = ()
    logged_point: Point | None = None
    workers: tuple[Facts, ...] = ()

    @property
    def window(self) -> tuple[float, float] | None:
        """On the log's clock. It is the same for every pool and worker."""
        return (self.episode.whole.start_s, self.episode.whole.end_s) if self.episode else None

    @property
    def phases(self) -> tuple[Phase, ...]:
        return ("prefill", "decode", "all") if self.role == "unified" else (self.role,)

    @property
    def steady(self) -> Load | None:
        return self.episode.steady if self.episode else None

    @property
    def timeline(self) -> Timeline | None:
        """A trace of GPUs that serve. Others, such as training runs, have no steps to price."""
        timeline = self.measured.timeline
        return timeline if timeline and set(timeline.phases) - {"unknown", "idle"} else None

    @property
    def pool(self) -> Pool | None:
        setup = self.measured.setup
        return setup.prefill_pool if self.role == "prefill" else setup.pool

    @property
    def logged(self) -> Logged:
        server = self.measured.setup.server(self.role)
        return server.logged if server else Logged()

    @property
    def off_peak(self) -> float:
        """The share of a production log's cost that its busiest stretch's rate would save."""
        return 1 - ((self.logged_point and self.logged_point.load_factor) or 1)

    @property
    def fleet(self) -> bool:
        demand = self.measured.demand
        return bool(demand and (demand.replicas or 0) > 1)

    @property
    def fits(self) -> float | None:
        """How many requests like today's one scheduler's KV pool holds."""
        pool, tokens = self.limits.pool_tokens, self.activity.request_tokens
        return max(pool / tokens, self.activity.batch or 0) if pool and tokens else None

    @property
    def ideal_hit(self) -> float | None:
        traffic = self.measured.traffic
        if self.point and self.point.ideal_hit_share is not None:
            return self.point.ideal_hit_share
        return traffic.ideal_cache_hit if traffic else None

    @property
    def cache_hit(self) -> float | None:
        return 0 if self.on("disable_radix_cache") else self.activity.cache_hit_share

    @property
    def each(self) -> str:
        """Follows a per-scheduler figure in a sentence."""
        return " on each rank" if self.limits.schedulers > 1 else ""

    @property
    def room(self) -> float | None:
        """The largest batch that both the cap and the pool allow."""
        return min(filter(None, (self.limits.cap, self.fits)), default=None)

    @property
    def queued(self) -> bool:
        if self.steady:
            return self.steady.queued_share > _OFTEN
        return (self.activity.queue or 0) >= 1

    def on(self, key: str) -> bool:
        return bool(self.settings.args.get(key))

    def noticed(self, kind: str) -> bool:
        servers = [self.server] if self.server else self.measured.serving.servers
        return any(notice.kind == kind for server in servers for notice in server.notices)


def gather_facts(measured: Measurements, point: Point | None = None) -> list[Facts]:
    """The pool that decodes, then the prefill pool, at that point or else the operating point."""
    point = point or measured.loads.operating
    workers = measured.loads.at(point)
    sweep, logged_point = measured.loads.sweep_of(point), None
    if point and point.load_factor:
        episode, scrape = workers[0].episode, workers[0].scrape
        seconds = episode.whole.duration_s if episode else scrape.duration_s if scrape else None
        logged_point, point = point, point.at_its_busiest(seconds or None)
        sweep = (point,)
    pools: dict[str, list[Facts]] = {}
    for worker in workers:
        release = _release(measured, worker.settings)
        facts = Facts(**vars(worker), measured=measured, release=release, point=point)
        if worker.role == workers[0].role:
            beyond = _beyond(point, sweep)
            facts = replace(facts, sweep=sweep, beyond=beyond, logged_point=logged_point)
        pools.setdefault(worker.role, []).append(facts)
    return [
        replace(pool[0], weight=sum(one.weight for one in pool), workers=tuple(pool))
        for pool in pools.values()
    ]


def _release(measured: Measurements, settings: ServerSettings) -> Release:
    if measured.setup.servers and not measured.setup.reported:
        return measured.setup.release  # What was derived from a command tells no release.
    reported = settings.version or (measured.setup.settings and measured.setup.settings.version)
    return infer_release(settings.args, reported or None, measured.variant.sglang_version)


def _beyond(point: Point | None, sweep: tuple[Point, ...]) -> tuple[Point, ...]:
    if point is None or point not in sweep or point.origin == "log":
        return ()
    heavier = sweep[sweep.index(point) + 1 :]
    best = max((one.rate(point.tokens) or 0 for one in heavier), default=0)
    return heavier if (point.rate() or 0) >= _PLATEAU * best else ()
