"""SGLang's server log, of any release, also as docker, kubectl, Slurm or Ray relay it."""

import re
from itertools import chain

from audit_lib.errors import EvidenceError
from audit_lib.evidence.record import Record
from audit_lib.evidence.server_log import collectors
from audit_lib.evidence.server_log.batches import BATCH
from audit_lib.evidence.server_log.launches import RETRACTION
from audit_lib.evidence.server_log.lines import take_apart
from audit_lib.evidence.server_log.notices import Notice
from audit_lib.evidence.server_log.records import (
    KvPool,
    Launch,
    ServerLog,
    Startup,
    Weights,
)
from audit_lib.evidence.server_log.sorting import ARGUMENTS, LogLines, stretches
from audit_lib.evidence.source import HEAD_BYTES, Source
from audit_lib.machine import map_ahead

__all__ = ["KvPool", "Launch", "Notice", "ServerLog", "Startup", "Weights", "read", "recognises"]

_ROUTER = re.compile(r"\b(?:smg|sglang_router_rs|sgl_model_gateway)::\w")
_SIGN = re.compile(
    rf"{BATCH}|{ARGUMENTS}|{RETRACTION}"
    r"|max_total_num_tokens=\d|Load weight end"
)
_TIME = re.compile(r"\d\d:\d\d:\d\d")
_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[{\["])')
# Binary data has them all over. A log has them in runs, where a crash or a rotation left a hole.
_STRAY_NUL = re.compile(r"(?<!\0)\0{1,7}(?!\0)")
_PREAMBLE_BYTES = 64 * 2**20


def recognises(source: Source) -> bool:
    """A job's own output can run on for megabytes before the server starts."""
    text = source.head_text
    if _JSON.match(text):
        if not collectors.MESSAGE_KEY.search(text.lstrip().partition("\n")[0]):
            return False
        text = "\n".join(collectors.lines_in(text)["message"])
    if len(_STRAY_NUL.findall(text)) > max(8, len(text) / 200):
        return False
    if _ROUTER.search(text) or any(map(_is_logged, text.split("\n"))):
        return True
    if len(source.head) < HEAD_BYTES:
        return False
    with source.open() as stream:
        more = stream.read(_PREAMBLE_BYTES)
    return any(mark in more for mark in (b" server_args=", b" batch, #", b" batch. #"))


def _is_logged(line: str) -> bool:
    """A line that a server wrote, rather than someone's note that quotes one."""
    sign = _SIGN.search(line)
    return bool(sign and (sign.start() < 40 or _TIME.search(line, 0, sign.start())))


def read(source: Source) -> list[Record]:
    """The log, then any benchmark reports and logged requests that it holds."""
    from audit_lib.evidence.benchmark import reports_in

    log = LogLines(source)
    blocks = map_ahead(lambda b: stretches(take_apart(collectors.lines_in(b))), source.blocks())
    for stretch in chain.from_iterable(blocks):
        log.add(stretch)
    reports = reports_in(log.report_lines, source.name)
    launches = tuple(filter(_says_something, (lines.finished() for lines in log.launches)))
    records = [*reports, *log.requests.records(source)]
    if launches:
        return [ServerLog(file=source.name, launches=launches), *records]
    if records:
        return records
    if _ROUTER.search(source.head_text):
        raise EvidenceError(
            "This is a router's log, which holds no scheduler lines",
            "Give the logs of the SGLang servers behind it",
        )
    raise EvidenceError(
        "The log holds no whole batch line and no server settings",
        "Give the server's whole output, from its start, at --log-level info",
    )


def _says_something(launch: Launch) -> bool:
    tables = launch.lines or launch.retractions.height or launch.balancedness.height
    return bool(launch.settings or tables or launch.notices or launch.startup != Startup())
