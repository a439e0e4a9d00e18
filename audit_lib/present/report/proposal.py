"""The recommended deployment: a sizing proposal by itself, or beside today's in an audit."""

import re
from collections.abc import Mapping
from typing import Any

from audit_lib import units
from audit_lib.present.page import Page
from audit_lib.present.report import blocks
from audit_lib.present.report.amounts import rounded
from audit_lib.present.report.blocks import WORDS, Block
from audit_lib.present.report.items import server_of

Results = Mapping[str, Any]


def is_advised(results: Results) -> bool:
    """Without a demand, a plan for a running deployment is worth showing only if it is smaller."""
    today, plans, sizing = results["today"], results["plans"], results["sizing"]
    if not (plans and today and sizing["calibrated"]) or sizing["need"]["demand_from"] != "assumed":
        return bool(plans)
    key = "monthly_cost" if today["monthly_cost"] and plans[0]["monthly_cost"] else "gpus"
    return bool(plans[0][key] < today[key])


def page_one(results: Results, scope: Page, chart: list[Block]) -> list[Block]:
    plans, currency = results["plans"], results["currency"]
    rows = [
        [
            *_row(WORDS("plans.other" if number else "plans.recommended"), plan, currency),
            _token_cost(plan, currency),
        ]
        for number, plan in enumerate(plans)
    ]
    first, *rest = blocks.sentences(scope.answer)
    test = units.clause(scope.missing[-1].what) if plans and scope.missing else None
    return [
        *blocks.paragraph(first, look="large"),
        *blocks.tiles(_tiles(plans[0], currency) if plans else ()),
        *blocks.paragraph(" ".join(rest)),
        *blocks.aside("caution", lines=results["cautions"]),
        *blocks.paragraph(WORDS("plans.to_confirm", test=test), f"{WORDS('plans.confirm')}."),
        *blocks.table([*WORDS["plans.headings"], WORDS("plans.token_heading")], rows),
        *chart,
    ]


def _tiles(plan: Results, currency: str) -> list[tuple[str, str, str] | None]:
    monthly, token = plan["monthly_cost"], plan["cost_per_million"]
    per = WORDS("cost.per", tokens="output")
    return [
        (WORDS("plans.gpus"), f"{plan['gpus']:,} {plan['gpu']}", WORDS("plans.predicted")),
        monthly and (WORDS("plans.monthly"), units.money(rounded(monthly), currency), ""),
        token and (WORDS("plans.token"), units.money(token["expected"], currency), per),
        (WORDS("limit.tile"), units.sentence(plan["limit"]), ""),
    ]


def beside_today(results: Results) -> list[Block]:
    """Today's fleet, what the roadmap leaves of it, and the best new set-up."""
    today, currency = results["today"], results["currency"]
    if not (today and is_advised(results)):
        return []
    plan, gpus = results["plans"][0], results["judgement"]["gpus_after"]
    shown, new = {WORDS("plans.today"): today}, WORDS("plans.recommended")
    fleet = results["cost"].get("fleet")
    # Where today is one replica, the saving is counted from the fleet that the demand needs.
    if fleet and fleet["replicas"] > 1 and fleet["gpus"] == fleet["replicas"] * today["gpus"]:
        copies = WORDS("plans.copies", replicas=fleet["replicas"])
        shown[WORDS("plans.unchanged")] = fleet | {"gpu": today["gpu"], "layout": copies}
    if gpus:
        left = today["monthly_cost"] and today["monthly_cost"] * gpus / today["gpus"]
        shown[WORDS("changes.after")] = {
            "gpu": today["gpu"],
            "gpus": gpus,
            "layout": WORDS("plans.tuned"),
            "monthly_cost": left,
        }
        cheaper = (
            plan["monthly_cost"] < left if left and plan["monthly_cost"] else plan["gpus"] < gpus
        )
        new = new if cheaper else WORDS("plans.other")
    new_layout = plan["launch"][0] != today["launch"][0]
    if new_layout or not gpus or plan["gpus"] != today["gpus"]:
        shown[new] = plan
    rows = [_row(name, one, currency) for name, one in shown.items()]
    note = WORDS(
        "plans.beside", new=new_layout, changes=new_layout and results["judgement"]["order"]
    )
    body = [*blocks.table(WORDS["plans.headings"], rows), *blocks.paragraph(note, look="small")]
    stated = results["sizing"]["need"]["demand_from"] != "assumed"
    return blocks.headed(WORDS("plans.for_demand" if stated else "plans.for_load"), body)


def against_roadmap(results: Results) -> list[Block]:
    """The search for a plan leaves out changes that the roadmap makes, so it may need more GPUs."""
    gpus, today = results["judgement"]["gpus_after"], results["today"]
    plan = next(iter(results["plans"]), None)
    if not (gpus and today and plan and plan["gpu"] == today["gpu"] and gpus < plan["gpus"]):
        return []
    return blocks.paragraph(WORDS("plans.roadmap_first", gpus=gpus, planned=plan["gpus"]))


def _row(name: str, plan: Results, currency: str) -> list[str]:
    monthly, gpus = plan["monthly_cost"], f"{plan['gpus']:,} {plan['gpu']}"
    if (possible := plan.get("gpus_range")) and possible["low"] != possible["high"]:
        gpus += f" ({possible['low']:,.0f} to {possible['high']:,.0f})"
    servers = re.sub(r" \([^)]*\)|;.*", "", plan["layout"])
    return [name, gpus, servers, units.money(rounded(monthly), currency) if monthly else ""]


def _token_cost(plan: Results, currency: str) -> str:
    token = plan["cost_per_million"]
    return units.money(token["expected"], currency) if token else ""


def launch(results: Results) -> list[Block]:
    """The commands of the recommended plan."""
    found = []
    for plan in results["plans"][:1]:
        for role, text in zip(plan["roles"], plan["launch"], strict=True):
            what = server_of(role)
            about = WORDS("commands.plan", role=what)
            found += blocks.paragraph(about, look="label")
            found += blocks.command(text, f"plan-{what.split()[0]}", about)
    layout = results["plans"][0]["layout"] if found else None
    instead = WORDS(
        "plans.launch_intro", layout=layout, other=layout and results["verdict"]["launch"]
    )
    return blocks.headed(WORDS("plans.launch"), [*blocks.paragraph(instead), *found])
