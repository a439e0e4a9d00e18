"""Reads SGLang's and DCGM's series from a Prometheus server into an evidence file."""

import gzip
import io
import json
import math
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import requests

from audit_lib.errors import AuditError
from audit_lib.evidence.metrics import dcgm
from audit_lib.files import digest, write_whole
from audit_lib.live.control import Progress, key_in
from audit_lib.measure.serving.counters import LATENCIES
from audit_lib.params.prometheus import Prometheus
from audit_lib.private import REDACTED, redact
from audit_lib.words import Words

WORDS = Words(__file__)

_LATENCIES = "|".join((*LATENCIES.values(), "time_per_output_token_seconds"))
_SCALARS = (
    "(prompt|generation|cached|realtime|evicted)_tokens_total",
    "num_(so_|retracted_)?requests_total",
    "num_(running|queue|grammar_queue)_reqs",
    "token_usage|max_total_num_tokens|gen_throughput|spec_accept_length|total_retracted_reqs",
    "cuda_graph_passes_total|uncached_prompt_tokens_histogram_sum",
    f"({_LATENCIES}|eplb_balancedness)_(sum|count)",
)
_DAY_S, _HOUR_S = 86_400, 3600
_STEPS_S, _MOST_POINTS = (1, 5, 15, 60, 300, 900), 2500
# Prometheus refuses more than 11,000 points a series, and a query that loads too many samples.
_PAGE_POINTS, _SMALLEST_PAGE = 1000, 8
_TOO_LARGE = ("too many samples", "exceeded", "limit", "timed out", "timeout", "deadline")
_TIMEOUT_S, _TRIES = 130, 3
_BUSY = (429, 502, 503)


class _TooLarge(AuditError):
    """A smaller page may be answered."""


def fetched(source: Prometheus, folder: Path) -> list[Path]:
    """The newest file that was fetched for these params, if any. Earlier runs keep the older."""
    return sorted(_home(source, folder).glob("prometheus-*.jsonl.gz"))[-1:]


def fetch(source: Prometheus, folder: Path, progress: Progress) -> Path:
    """Only range queries are sent. The file is written whole or not at all, a series a line."""
    span_s = source.days * _DAY_S
    end_s = min(time.time(), source.end.timestamp() if source.end else math.inf)
    step_s = next((step for step in _STEPS_S if span_s / step <= _MOST_POINTS), _STEPS_S[-1])
    # Histograms and GPUs have many series, and are read by the hour.
    coarse_s = _HOUR_S if step_s >= 60 else step_s
    queries = (
        ("counters", f"sglang[:_]({'|'.join(_SCALARS)})", source.selector, step_s),
        ("latencies", f"sglang[:_]({_LATENCIES})_bucket", source.selector, coarse_s),
        ("GPU telemetry", "|".join(dcgm.NAMES), source.gpu_selector or source.selector, coarse_s),
    )
    packed = io.BytesIO()
    with gzip.open(packed, "wt", 3, encoding="utf-8") as lines:
        for what, names, selector, step in queries:
            progress(WORDS("progress.prometheus", what=what))
            query = "{" + ",".join(filter(None, (f'__name__=~"{names}"', selector))) + "}"
            times = range(math.ceil((end_s - span_s) / step) * step, int(end_s) + 1, step)
            found = 0
            for reply in _pages(source, query, times):
                found += len(series := reply["data"]["result"])
                lines.writelines(f"{json.dumps(one, separators=(',', ':'))}\n" for one in series)
                if series and (warnings := reply.get("warnings")):
                    lines.write(
                        json.dumps({"warnings": _said(source, warnings).split("\n")}) + "\n"
                    )
            if not found and what == "counters":
                raise AuditError(_nothing_there(source))
    stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
    path = _home(source, folder) / f"prometheus-{stamp}.jsonl.gz"
    write_whole(path, packed.getvalue())
    return path


def _home(source: Prometheus, folder: Path) -> Path:
    asked = source.model_dump(mode="json", exclude={"token_env", "user"})
    return folder / f"history-{digest(asked)[:8]}"


def _nothing_there(source: Prometheus) -> str:
    chosen = " that match prometheus.selector" if source.selector else ""
    return (
        f"{source.url} has no SGLang series{chosen} in those {source.days:g} days. Check that the "
        "servers run with --enable-metrics and that this Prometheus scrapes them."
    )


def _pages(source: Prometheus, query: str, times: range) -> Iterator[dict[str, Any]]:
    """A page that is refused for its size is halved, and so are those after it."""
    size = _PAGE_POINTS
    while page := times[:size]:
        try:
            yield _ask(
                source, {"query": query, "start": page[0], "end": page[-1], "step": page.step}
            )
        except _TooLarge:
            if len(page) <= _SMALLEST_PAGE:
                raise
            size = len(page) // 2
        else:
            times = times[size:]


def _ask(source: Prometheus, asked: dict[str, Any]) -> dict[str, Any]:
    for attempt in range(_TRIES):
        time.sleep(attempt)
        reply = _get(source, asked)
        if reply.status_code not in _BUSY:
            break
    try:
        body = dict(reply.json())
        if reply.status_code == 200 and isinstance(body["data"]["result"], list):
            return body
    except (ValueError, TypeError, KeyError):
        body = {"error": reply.text} if reply.status_code >= 400 else {}
    status, said = reply.status_code, _said(source, [body.get("error") or reply.reason])
    if status in (401, 403):
        advice = "Name the variable that holds its token in prometheus.token_env."
        advice = "It refused the token (prometheus.token_env)." if source.token_env else advice
        raise AuditError(f"{source.url} gave HTTP {status}. {advice}")
    if status < 400 or status == 404:
        raise AuditError(
            f"{source.url} does not answer as Prometheus's query API does (HTTP {status}). Give "
            "Prometheus's own address, not that of Grafana, a login page or the SGLang server."
        )
    refusal = f"{source.url} refused a query (HTTP {status}): {said}."
    if status in (413, 504) or any(words in said.lower() for words in _TOO_LARGE):
        raise _TooLarge(f"{refusal} Narrow it with prometheus.selector.")
    raise AuditError(refusal)


def _get(source: Prometheus, asked: dict[str, Any]) -> requests.Response:
    """Through no proxy and no redirect, so that the token reaches that address alone."""
    token = key_in("prometheus.token_env", source.token_env)
    bearer = {"Authorization": f"Bearer {token}"} if token and not source.user else {}
    try:
        with requests.Session() as session:
            session.trust_env = False
            return session.get(
                f"{source.url}/api/v1/query_range",
                params=asked,
                headers=bearer,
                auth=(source.user, token or "") if source.user else None,
                timeout=(10, _TIMEOUT_S),
                allow_redirects=False,
                verify=os.environ.get("SSL_CERT_FILE") or True,
            )
    except requests.ReadTimeout:
        raise AuditError(
            f"{source.url} gave no answer in {_TIMEOUT_S} s. Narrow prometheus.selector."
        ) from None
    except requests.RequestException as error:
        raise AuditError(
            f"{source.url} could not be reached ({type(error).__name__}). Check prometheus.url; "
            "for a private certificate authority, set SSL_CERT_FILE."
        ) from None


def _said(source: Prometheus, sentences: list[Any]) -> str:
    """A gateway may repeat the request in its reply."""
    text = "\n".join(map(str, sentences))
    token = key_in("prometheus.token_env", source.token_env)
    return redact(text.replace(token, REDACTED) if token else text)[:200].strip().rstrip(".")
