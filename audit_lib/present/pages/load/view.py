"""What the load page is about: one point, and the logged episode and scrape that go with it."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from audit_lib.evidence.load_run.record import LoadRun
from audit_lib.measure.loads import Loads
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import Point
from audit_lib.measure.serving import Episode, Load, Server, Serving
from audit_lib.measure.traffic import Traffic
from audit_lib.present.exhibits import Exhibits
from audit_lib.tables.loads import loads_frame
from audit_lib.words import Words

words = Words(__file__)
exhibits = Exhibits(words)


@dataclass(frozen=True, eq=False)
class View:
    measured: Measurements

    @property
    def loads(self) -> Loads:
        return self.measured.loads

    @cached_property
    def rows(self) -> pl.DataFrame | None:
        """This variant's part of the `loads` table."""
        return loads_frame(self.measured)

    @property
    def point(self) -> Point | None:
        return self.loads.operating

    @property
    def serving(self) -> Serving:
        return self.loads.serving

    @property
    def server(self) -> Server | None:
        """A log that did not see the operating point is still shown, with a caution."""
        server = self.serving.main
        return server if server and server.main else self.loads.logged.main

    @property
    def episode(self) -> Episode | None:
        return self.server.main if self.server else None

    @property
    def scrape(self) -> Load | None:
        return self.serving.scrape

    @property
    def traffic(self) -> Traffic | None:
        return self.measured.traffic

    @property
    def runs(self) -> tuple[LoadRun, ...]:
        return tuple(self.measured.evidence.of(LoadRun))

    @property
    def each(self) -> str:
        """Follows a batch or a queue in a sentence."""
        scraped = self.scrape.schedulers if self.scrape else 1
        return per_rank(self.server.ranks if self.server else scraped)


def per_rank(ranks: int) -> str:
    return words["per_rank"] if ranks > 1 else ""
