"""The page that ranks every deployment in an output folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import polars as pl

from audit_lib import units
from audit_lib.files import Cache
from audit_lib.present import charts
from audit_lib.present.figures import figure
from audit_lib.present.html import render
from audit_lib.present.page import Chart
from audit_lib.present.report.amounts import headline_cost, monthly_saving, rounded
from audit_lib.roadmap.results import CONSTRAINTS
from audit_lib.words import Words

WORDS = Words(__file__)


@dataclass(frozen=True)
class Failure:
    """Why the newest attempt gave no report, and a link from the index to where that shows."""

    cause: str
    link: str
    link_text: str


@dataclass(frozen=True)
class History:
    """`runs` maps each finished run's id to its `audit.json`, oldest first.

    `papers` maps a run's id to its working papers, as paths from the index.
    """

    name: str
    failure: Failure | None
    runs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    papers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    cache: Cache = field(default_factory=Cache)


def index_page(histories: Sequence[History]) -> str:
    return render("index.html", rows=sorted(map(_row, histories), key=lambda row: row["rank"]))


def _row(history: History) -> dict[str, Any]:
    runs = [_run(history, run_id) for run_id in history.runs]
    row = {"name": history.name, "failure": history.failure, "runs": runs, "rank": (3, "", 0.0)}
    if not runs:
        return row
    newest = list(history.runs.values())[-1]
    judgement = newest["judgement"]
    titles = {name: item["title"] for name, item in judgement["added"].items()}
    titles |= {item["id"]: item["title"] for item in newest["roadmap"]} | judgement.get(
        "titles", {}
    )
    share = (judgement["combined_saving"] or {}).get("expected")
    saving, rank = WORDS("index.no_saving"), (2, "", 0.0)
    if share is not None:
        saving, rank = WORDS("index.share", share=share), (1, "", -share)
    # Runs of the first release recorded no monthly saving under the consultant's order.
    kept = [item["money"] for item in newest["roadmap"] if item["id"] in judgement["order"]]
    if monthly := judgement.get("monthly_saving", monthly_saving(kept)):
        amount = units.money(rounded(monthly["expected"]), newest["currency"])
        cash = monthly["kind"] == "cash"
        saving = WORDS("index.cash" if cash else "index.capacity", amount=amount, share=saving)
        rank = (0, newest["currency"], -monthly["expected"])
    chart, order = _trend(history), judgement["order"]
    return row | {
        "synthetic": newest["synthetic"],
        "saving": saving,
        "rank": rank,
        "first": titles.get(order[0], "") if order else WORDS("index.no_item"),
        "figure": figure(chart, history.cache) if chart else None,
    }


def _run(history: History, run_id: str) -> dict[str, Any]:
    results = history.runs[run_id]
    cost, unit, tokens = headline_cost(results)
    verdict = results["verdict"]
    doubt = verdict["confidence"] == "low" and verdict["constraint"] != "unknown"
    priced = WORDS("index.per_million", amount=units.money(cost, unit), tokens=tokens)
    constraint = units.sentence(CONSTRAINTS[verdict["constraint"]])
    return {
        "id": run_id,
        "link": quote(f"{history.name}/{run_id}/report.html"),
        "date": results["finished"][:16].replace("T", " "),
        "cost": WORDS("index.no_cost") if cost is None else priced,
        "constraint": WORDS("index.unconfirmed", constraint=constraint) if doubt else constraint,
        "papers": history.papers.get(run_id, ()),
    }


def _trend(history: History) -> Chart | None:
    """Only runs priced in the newest one's unit and tokens can share an axis."""
    costs = {run_id: headline_cost(results) for run_id, results in history.runs.items()}
    _, unit, tokens = list(costs.values())[-1]
    alike = {run: c[0] for run, c in costs.items() if c[0] is not None and c[1:] == (unit, tokens)}
    if len(alike) < 2:
        return None
    first, *_, last = (units.money(cost, unit) for cost in alike.values())
    title = WORDS.first("trend.title", same=first == last, tokens=tokens, first=first, last=last)
    rows = pl.DataFrame({"run": list(alike), "cost": list(alike.values())}, strict=False)
    axis = WORDS("index.per_million", amount=unit, tokens=tokens)
    spec = charts.bars(rows.tail(12), "cost", "run", x_title=axis)
    return Chart(title, rows, spec, WORDS("trend.reading"))
