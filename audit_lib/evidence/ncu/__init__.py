"""Nsight Compute: how near each profiled launch came to the GPU's limits."""

import re

from audit_lib.errors import EvidenceError
from audit_lib.evidence.ncu import printed, report
from audit_lib.evidence.ncu.profile import KernelProfile
from audit_lib.evidence.record import Record
from audit_lib.evidence.source import Source
from audit_lib.words import Words

__all__ = ["KernelProfile", "read", "recognises"]

WORDS = Words(__file__)

_FAILURES = (
    (re.compile(r"^==ERROR== ERR_NVGPUCTRPERM", re.M), WORDS["failures.permission"]),
    (re.compile(r"^==WARNING== No kernels were profiled", re.M), WORDS["failures.no_kernels"]),
)


def recognises(source: Source) -> bool:
    text = source.head_text
    return (
        source.raw_head.startswith(report.MAGIC)
        or printed.csv_start(text) is not None
        or printed.is_text_page(text)
        or any(pattern.search(text) for pattern, _ in _FAILURES)
    )


def read(source: Source) -> list[Record]:
    profile = (
        report.read_report(source) if source.raw_head.startswith(report.MAGIC) else _printed(source)
    )
    if untimed := profile.launches["duration_ns"].null_count():
        source.warn(WORDS("warnings.untimed", untimed=untimed))
    return [profile]


def _printed(source: Source) -> KernelProfile:
    text = source.text()
    if (start := printed.csv_start(text)) is not None:
        return printed.read_csv(source, text[start:])
    for pattern, (cause, remedy) in _FAILURES:
        if pattern.search(text) and not printed.is_text_page(text):
            raise EvidenceError(cause, remedy)
    return printed.read_text(source, text)
