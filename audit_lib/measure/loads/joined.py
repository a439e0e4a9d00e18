"""Every source joined to its point, and the one operating point."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from audit_lib.evidence.server_info import ServerInfo
from audit_lib.evidence.telemetry import GpuTelemetry
from audit_lib.measure.history import History
from audit_lib.measure.loads import agreement
from audit_lib.measure.loads.activity import from_log, from_point, with_gauges, with_split
from audit_lib.measure.loads.doubts import Doubt, of_log, of_logged_rate, of_point
from audit_lib.measure.loads.limits import Limits, limits_of
from audit_lib.measure.loads.matching import Seen, began_with, same_server, schedulers_of
from audit_lib.measure.points import Point, main_sweep, sweeps_of
from audit_lib.measure.points.alike import changed_settings
from audit_lib.measure.serving import Episode, Load, Server, Serving
from audit_lib.measure.serving.gpus import measure_gpus
from audit_lib.measure.serving.together import leading, together
from audit_lib.measure.setup import Setup
from audit_lib.model.settings import Role, ServerSettings
from audit_lib.params.scope import Targets


@dataclass(frozen=True, eq=False, kw_only=True)
class Worker:
    """One server at one point. `weight` is its share of the logged GPUs.

    `settings.args` is empty when unknown. `episode` is the stretch of its log that the point
    covers; of production traffic, the busiest stretch, which sizes the fleet. `activity` is what
    its scheduler did: from the log, or else from the client and from `scrape`.
    """

    role: Role
    weight: float
    settings: ServerSettings
    limits: Limits
    activity: Load
    server: Server | None = None
    episode: Episode | None = None
    scrape: Load | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Loads:
    """`why` says in a few words why `operating` is the point that the audit is about.

    `episodes` and `scrapes` say what saw each point. `logged` is logs and scrapes unjoined.
    """

    points: tuple[Point, ...]
    operating: Point | None
    why: str
    episodes: Mapping[Point, Sequence[Seen]]
    scrapes: Mapping[Point, Load]
    logged: Serving
    history: History | None
    setup: Setup
    targets: Targets
    replies: Sequence[ServerInfo]
    telemetry: Sequence[GpuTelemetry]
    _workers: dict[Point | None, tuple[Worker, ...]] = field(default_factory=dict)

    @cached_property
    def sweep(self) -> tuple[Point, ...]:
        """The operating point's sweep, by rising load."""
        return tuple(main_sweep(self.points))

    @cached_property
    def sweeps(self) -> tuple[tuple[Point, ...], ...]:
        """Every sweep with a throughput, the operating point's first."""
        return tuple(map(tuple, sweeps_of([point for point in self.points if point.rate()])))

    def sweep_of(self, point: Point | None) -> tuple[Point, ...]:
        return next((one for one in self.sweeps if point and one[0].series == point.series), ())

    @property
    def now(self) -> Worker:
        """The server that decodes, at the operating point."""
        return self.at()[0]

    def at(self, point: Point | None = None) -> tuple[Worker, ...]:
        """Every server that was up at that point, by default the operating point."""
        point = point or self.operating
        if point not in self._workers:
            servers = self._servers_at(point)
            others = (self._worker(None, server, servers) for server in servers[1:])
            first = self._worker(point, next(iter(servers), None), servers)
            self._workers[point] = (first, *others, *self._typed_prefill(first))
        return self._workers[point]

    def _typed_prefill(self, first: Worker) -> Iterator[Worker]:
        """A prefill pool that is known only from its launch command."""
        typed = self.setup.server("prefill")
        if typed and not typed.reported and first.role == "decode":
            settings, ranks = typed.settings, schedulers_of(None, typed.settings, 1)
            limits = limits_of(settings, self.setup, ranks, None, None, None)
            yield Worker(
                role="prefill", weight=0, settings=settings, limits=limits, activity=Load()
            )

    @property
    def reported(self) -> list[ServerSettings]:
        """The settings that the servers gave at the operating point, in logs and in replies."""
        reply = self.operating.server if self.operating else None
        logs = [one for one in self._servers_at(self.operating) if one.settings]
        same = (
            one.settings
            for one in logs
            if one.main or not (reply and changed_settings(reply.settings, one.settings))
        )
        return list(filter(None, (*same, reply.settings if reply else None)))

    def stretches(self, point: Point, server: Server) -> list[Load]:
        """When that server worked on that point: once for each repeat."""
        beside = [(one.server, one.server.main) for one in self.at(point)[1:] if one.server]
        seen = (*self.episodes.get(point, ()), *beside)
        return [episode.whole for one, episode in seen if episode and one.name == server.name]

    @cached_property
    def serving(self) -> Serving:
        """The logs, scrapes and GPU telemetry at the operating point."""
        concurrent = self._servers_at(self.operating)
        names = {server.name for server in concurrent}
        servers = (*concurrent, *(one for one in self.logged.servers if one.name not in names))
        episode = concurrent[0].main if concurrent else None
        cautions = (text for server in concurrent for text in of_log(server))
        return replace(
            self.logged,
            servers=servers,
            concurrent=concurrent,
            scrape=self.now.scrape or next(iter(self.logged.scrapes), None),
            gpus=measure_gpus(self.telemetry, episode.whole if episode else None),
            notes=(*self.logged.notes, *cautions),
        )

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        point, texts = self.operating, [*self._disagreements()]
        texts += self.history.doubts if self.history else ()
        unseen = bool(leading(self.logged.servers)) and point not in self.episodes
        own = of_point(point, self.sweep, self.targets, unseen) if point else ()
        return (*own, *(Doubt("cost", text) for text in texts))

    def _disagreements(self) -> Iterator[str]:
        point = self.operating
        yield from agreement.of_invalid(point, self.points)
        if point is None:
            return
        yield from agreement.of_gpus(point, self.points, self.setup)
        if point.origin == "log":
            for server in self.serving.concurrent:
                yield from (*of_logged_rate(server), *agreement.of_interval(server))
        elif point.origin != "metrics":
            yield from agreement.with_log(point, self.serving.concurrent)
            if scrape := self.scrapes.get(point):
                yield from agreement.with_counters(point, scrape, self.logged.scrapes, self.setup)

    @property
    def cache_hit(self) -> float | None:
        """The share of input that the cache served at the operating point: under PD, prefill's."""
        known = [
            *(one.activity.cache_hit_share for one in self.at() if one.role != "decode"),
            self.operating.cache_hit_share if self.operating else None,
            *(one.cache_hit_share for one in self.logged.scrapes if one.role == "prefill"),
        ]
        return next((share for share in known if share is not None), None)

    def _servers_at(self, point: Point | None) -> tuple[Server, ...]:
        """A log of other loads still tells the server's limits, so it stays without an episode."""
        if point is None:
            return self.logged.concurrent
        for server, episode in self.episodes.get(point, ()):
            return together(self.logged.servers, server, within_run(episode, point))
        alike = (one for one in leading(self.logged.servers) if same_server(point, one))
        return tuple(replace(server, main=None) for server in alike)[:1]

    def _scrape_at(self, point: Point | None) -> Load | None:
        decoding = (one for one in self.logged.scrapes if one.role != "prefill")
        return self.scrapes.get(point) if point else next(decoding, None)

    def _worker(self, point: Point | None, server: Server | None, up: Sequence[Server]) -> Worker:
        """With `point`, what the client and the counters saw fills in what the log lacks."""
        first = not up or server is up[0]
        reply = point.server if point else None
        stated = [one.settings for one in (reply, server) if one]
        assumed = [one.settings for one in (point, self.setup) if one and first]
        settings = next(filter(None, (*stated, *assumed)), ServerSettings({}))
        role = server.role if server else settings.role
        reply = reply or next((one for one in self.replies if one.settings.role == role), None)
        scrape = self._scrape_at(point) if first else None
        ranks = sum(one.ranks for one in up if one.role == role) or (
            scrape.schedulers if scrape else 1
        )
        schedulers = schedulers_of(point or self.operating, settings, ranks)
        limits = limits_of(settings, self.setup, schedulers, server, reply, scrape)
        episode = _timed(server, first)
        sweep = self.sweep_of(point)
        if point and point.load_factor:
            point, sweep = point.at_its_busiest(None), ()
        activity = from_point(point, sweep, limits) if point else Load()
        if server and episode:
            activity = with_split(from_log(server, episode), activity, limits)
        elif scrape:
            own = len(sweep) <= 1 or bool(point and (point.counted or began_with(scrape, point)))
            activity = with_gauges(activity, scrape, limits, alone=own)
        return Worker(
            role=role,
            weight=(server.gpus or 1) / sum(one.gpus or 1 for one in up) if server else 1,
            settings=settings,
            limits=limits,
            activity=activity,
            server=server,
            episode=episode,
            scrape=scrape,
        )


def _timed(server: Server | None, first: bool) -> Episode | None:
    if not (server and (episode := server.main)) or (first and not episode.whole.total_tokens):
        return None  # Too few lines to time.
    return judged(episode)


def judged(episode: Episode) -> Episode:
    """Production traffic is judged by its busiest stretch."""
    return replace(episode, whole=episode.steady) if episode.production else episode


def within_run(episode: Episode, point: Point) -> Episode:
    """Where the episode outlasts the benchmark's run, the extra idle time is not the run's."""
    whole = episode.whole
    outside = min(whole.idle_share, 1 - (point.run_s or whole.duration_s) / whole.duration_s)
    if not 0 < outside < 1:
        return episode
    busy = ("prefill_share", "decode_share", "on_graph_share", "off_graph_share")
    shares = {name: getattr(whole, name) / (1 - outside) for name in busy}
    idle = (whole.idle_share - outside) / (1 - outside)
    return replace(episode, whole=replace(whole, **shares, idle_share=idle))
