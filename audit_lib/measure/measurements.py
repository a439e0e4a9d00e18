"""One variant's measurements, each computed from its evidence when first asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.collect import Mapper
from audit_lib.evidence.expert_counts import ExpertCounts, ExpertPlacement
from audit_lib.evidence.kernel_totals import KernelTotals
from audit_lib.evidence.ncu import KernelProfile
from audit_lib.evidence.server_info import ServerInfo
from audit_lib.evidence.server_log import ServerLog
from audit_lib.evidence.trace import Trace
from audit_lib.measure.captures import DEFAULT_URL
from audit_lib.measure.history import History, measure_history
from audit_lib.measure.loads import Loads, measure_loads
from audit_lib.measure.loads.usual import usual_load
from audit_lib.measure.points import Point
from audit_lib.measure.serving import Serving, serving_from
from audit_lib.measure.setup import Setup, resolve_setup
from audit_lib.measure.usual import UsualLoad
from audit_lib.params import Variant
from audit_lib.params.cost import Demand

if TYPE_CHECKING:
    from audit_lib.measure.experts import ExpertLoad
    from audit_lib.measure.kernels import Kernels
    from audit_lib.measure.timeline import Timeline
    from audit_lib.measure.traffic import Traffic

_T = TypeVar("_T")
Remember = Callable[[str, Callable[[], Any]], Any]


class Measurements:
    """`mapper` spreads per-rank work over processes; `remember` keeps results between notebooks.

    Imports wait until they are needed, so that a notebook loads only its own analysis.
    """

    OF_THE_EVIDENCE_ALONE = ("logged",)

    def __init__(
        self,
        variant: Variant,
        evidence: Evidence,
        mapper: Mapper = map,
        remember: Remember | None = None,
    ) -> None:
        self.variant = variant
        self.evidence = evidence
        self._mapper = mapper
        self._remember = remember

    def under(self, variant: Variant) -> Measurements:
        """The same analysis of logs and traces, at another price, demand or set of targets."""

        def shared(name: str, compute: Callable[[], Any]) -> Any:
            return getattr(self, name) if hasattr(Measurements, name) else compute()

        return Measurements(variant, self.evidence, self._mapper, shared)

    @property
    def port(self) -> int | None:
        """Where the evidence says that the server listens, unless the params give its address."""
        settings = None if self.variant.server else self.setup.settings
        return settings.positive("port") if settings else None

    @property
    def url(self) -> str:
        """The server's address, as capture commands give it."""
        return self.variant.server.url if self.variant.server else DEFAULT_URL

    def kept(self, name: str, compute: Callable[[], _T]) -> _T:
        """A result that depends only on the variant and its evidence, from the cache."""
        return self._remember(name, compute) if self._remember else compute()

    @cached_property
    def setup(self) -> Setup:
        """A server that was restarted between runs is taken as it was at the operating point."""
        busiest = resolve_setup(self.variant, self.evidence)
        launches = sum(len(log.launches) for log in self.evidence.of(ServerLog))
        if launches + len(self.evidence.of(ServerInfo)) < 2:
            return busiest
        loads = measure_loads(self.variant, self.evidence, busiest, self.logged, None)
        return resolve_setup(self.variant, self.evidence, loads.reported)

    @cached_property
    def logged(self) -> Serving:
        return self.kept("logged", lambda: serving_from(self.evidence))

    @cached_property
    def history(self) -> History | None:
        return self.kept("history", lambda: measure_history(self.evidence, self.setup))

    @cached_property
    def loads(self) -> Loads:
        return measure_loads(self.variant, self.evidence, self.setup, self.logged, self.history)

    @property
    def serving(self) -> Serving:
        return self.loads.serving

    @property
    def demand(self) -> Demand | None:
        """The params' demand, else that of the production history."""
        return self.variant.demand or (self.history.demand if self.history else None)

    @cached_property
    def points(self) -> tuple[Point, ...]:
        return self.loads.points

    @cached_property
    def traffic(self) -> Traffic | None:
        from audit_lib.measure.traffic import measure_traffic

        return self.kept(
            "traffic", lambda: measure_traffic(self.evidence, self.variant.workload, self.loads)
        )

    @cached_property
    def usual(self) -> UsualLoad:
        return usual_load(self.loads)

    @cached_property
    def timeline(self) -> Timeline | None:
        from audit_lib.measure.timeline import analyse

        def compute() -> Timeline:
            settings = None if self.setup.disaggregated else self.setup.settings
            gpus = settings.tp * settings.pp if settings else None
            classes = self.variant.kernel_classes
            return analyse(
                self.evidence.of(Trace), classes, self._mapper, self.usual, gpus, self.url
            )

        return self.kept("timeline", lambda: compute() if self.evidence.of(Trace) else None)

    @cached_property
    def kernels(self) -> Kernels | None:
        from audit_lib.measure.kernels import measure_kernels

        def compute() -> Kernels | None:
            records = self.evidence.of(KernelTotals), self.evidence.of(KernelProfile)
            classes = self.variant.kernel_classes
            return measure_kernels(
                self.timeline, *records, self.setup, self.usual, classes, self.url
            )

        return self.kept("kernels", compute)

    @cached_property
    def experts(self) -> ExpertLoad | None:
        from audit_lib.measure.experts import measure_experts

        def compute() -> ExpertLoad | None:
            records = self.evidence.of(ExpertCounts), self.evidence.of(ExpertPlacement)
            wanted = self.variant.experts
            return measure_experts(*records, self.setup, self.usual, self.timeline, wanted)

        return self.kept("experts", compute)
