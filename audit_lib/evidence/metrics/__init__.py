"""Prometheus series of SGLang, vLLM and DCGM: scrapes, query results and Grafana's exports."""

from audit_lib.errors import EvidenceError
from audit_lib.evidence.metrics import exposition, grafana, query_json
from audit_lib.evidence.metrics.dcgm import telemetry_in
from audit_lib.evidence.metrics.readings import RATE
from audit_lib.evidence.metrics.samples import COUNTER, SERIES, Metrics, metrics_in
from audit_lib.evidence.record import Record
from audit_lib.evidence.source import Source
from audit_lib.words import Words

__all__ = ["COUNTER", "RATE", "SERIES", "Metrics", "read", "recognises"]

WORDS = Words(__file__)

_FORMATS = (query_json, exposition, grafana)


def recognises(source: Source) -> bool:
    return any(one.recognises(source) for one in _FORMATS)


def read(source: Source) -> list[Record]:
    readings = next(one for one in _FORMATS if one.recognises(source)).read(source)
    found = metrics_in(readings, source.name), telemetry_in(readings, source.name)
    if not any(found):
        if source.doubts:
            raise EvidenceError(*source.doubts[0].rsplit(". ", 1))
        raise EvidenceError(
            "It holds no SGLang, vLLM or DCGM sample",
            "Start the server with --enable-metrics, send it a request, and capture them again",
        )
    if found[0] and found[0].queried and found[0].samples["time_s"].n_unique() == 1:
        source.warn(WORDS("warnings.one_moment"))
    return [record for record in found if record]
