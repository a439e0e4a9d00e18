"""Which launch each line of a log belongs to."""

from itertools import pairwise
from typing import NamedTuple

import polars as pl

from audit_lib.evidence.benchmark.text_report import MARKS as REPORT_MARKS
from audit_lib.evidence.packed import Packed
from audit_lib.evidence.server_log.arguments import parse_arguments
from audit_lib.evidence.server_log.batches import BATCH, parse_batches
from audit_lib.evidence.server_log.launches import MARKS, LaunchLines
from audit_lib.evidence.source import Source
from audit_lib.evidence.traffic.request_log import REQUEST_LINE, RequestLog
from audit_lib.model.settings import ServerSettings
from audit_lib.words import Words

WORDS = Words(__file__)

ARGUMENTS = r"server_args=(?:ServerArgs\(|\{)"
# Every release prints the queue, and all but the prefill lines of later ones print it last.
_WHOLE_BATCH = r"(?i)#queue-req: [0-9]"
# An error that repeats a request's body, whose words are not the server's.
_ECHO = r"""['"](?:content|text|prompt|input|messages)['"]: ?['"\[]"""
_MESSAGE = pl.col("message")


class Stretch(NamedTuple):
    """Lines up to the next `server_args` line, if there is one, by kind."""

    requests: pl.DataFrame
    others: pl.DataFrame
    batches: pl.DataFrame
    cut: bool
    folded: bool
    start: pl.DataFrame


def stretches(lines: pl.DataFrame) -> list[Stretch]:
    """All that can be done without the lines before these, and so in any thread.

    Requests go first, so that no prompt is ever taken for the server's own words.
    """
    request = (_MESSAGE.str.find(REQUEST_LINE.pattern) < 300).fill_null(False)
    lines = lines.with_columns(request=request, batch=_MESSAGE.str.contains(BATCH))
    own = ~pl.col("request")
    starts = lines.select(pl.arg_where(own & ~pl.col("batch") & _MESSAGE.str.contains(ARGUMENTS)))
    found = []
    for before, start in pairwise([-1, *starts.to_series(), lines.height]):
        part = lines[before + 1 : start]
        batches = part.filter(own, "batch").drop("request", "batch")
        whole = batches.filter(_MESSAGE.str.contains(_WHOLE_BATCH))
        found.append(
            Stretch(
                requests=part.filter("request").select("message", "time_s"),
                others=part.filter(own, ~pl.col("batch")).drop("request"),
                batches=parse_batches(whole),
                cut=whole.height < batches.height,
                folded=whole["message"].str.contains("x across cluster]", literal=True).any(),
                start=lines[start : start + 1].select("origin", "time_s", "message"),
            )
        )
    return found


class LogLines:
    """Sorts lines into launches, by who relayed them and by the `server_args` lines between."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.launches: list[LaunchLines] = []
        self.requests = RequestLog()
        self.report_lines: list[str] = []
        self._current: dict[str, LaunchLines] = {}
        self._pools: dict[tuple[str, str], LaunchLines] = {}

    def add(self, stretch: Stretch) -> None:
        for message, time_s in stretch.requests.iter_rows():
            self.requests.add(message, time_s)
        if stretch.cut:
            self.source.warn(WORDS("warnings.cut_batches"))
        if stretch.folded:
            self.source.doubt(WORDS("warnings.folded"))
        self._add_others(stretch.others)
        self._add_batches(stretch.batches)
        for start in stretch.start.iter_rows():
            self._start(*start)

    def _add_others(self, others: pl.DataFrame) -> None:
        self.report_lines += others.filter(_MESSAGE.str.contains(REPORT_MARKS))["message"].to_list()
        others = others.filter(_MESSAGE.str.contains(MARKS), ~_MESSAGE.str.contains(_ECHO))
        for (origin,), own in others.group_by("origin", maintain_order=True):
            self._launch(str(origin)).others.append(own)

    def _add_batches(self, batches: pl.DataFrame) -> None:
        for (origin,), own in batches.group_by("origin", maintain_order=True):
            launch = self._launch(str(origin))
            if launch.settings and launch.settings.role != "unified":
                for (decode,), part in own.drop("origin").group_by("decode"):
                    pool = (str(origin), "decode" if decode else "prefill")
                    self._pools.get(pool, launch).batches += Packed.of([part])
            else:
                launch.batches += Packed.of([own.drop("origin")])

    def _launch(self, origin: str, fresh: bool = False) -> LaunchLines:
        if fresh or origin not in self._current:
            self._current[origin] = LaunchLines()
            self.launches.append(self._current[origin])
        return self._current[origin]

    def _start(self, origin: str, time_s: float | None, message: str) -> None:
        arguments, whole = parse_arguments(message.partition("server_args=")[2])
        if not whole:
            self.source.warn(WORDS("warnings.cut_settings"))
        if "tp_size" not in arguments:
            return
        launch = self._launch(origin)
        node = arguments.get("node_rank")
        if launch.settings and not launch.batches and node != launch.settings.args.get("node_rank"):
            return
        launch = self._launch(origin, fresh=bool(launch.settings or launch.batches))
        launch.settings, launch.started_s = ServerSettings.from_args(arguments), time_s
        self._pools[origin, launch.settings.role] = launch
