"""The `checks` table."""

import polars as pl

from audit_lib.measure.scope.limits import above_hardware
from audit_lib.params import BASELINE
from audit_lib.roadmap.study import Study


def rows(study: Study, variant: str) -> pl.DataFrame:
    measured = study.measured(variant)
    loads, timeline = measured.loads, measured.timeline
    found: list[tuple[str, str | None, str]] = []
    found += [("scope", "cost", text) for text in measured.setup.cautions]
    for file in measured.evidence.files:
        found += [("cost", "cost", f"{file.name}: {text}") for text in file.doubts]
    if point := loads.operating:
        texts = (above_hardware(measured.setup, point), *point.notes)
        found += [("cost", "cost", text) for text in texts if text]
    else:
        untimed = (one for one in measured.points if one.origin == "metrics" and not one.rate())
        found += [("cost", "cost", text) for one in untimed for text in one.notes]
    found += [("load", *doubt) for doubt in loads.doubts]
    found += [("load", None, text) for text in measured.serving.notes]
    found += [("timeline", None, one.reason) for one in timeline.quality.doubts] if timeline else []
    for step, result in (("kernels", measured.kernels), ("experts", measured.experts)):
        found += [(step, None, text) for text in result.cautions] if result else []
    schema = dict.fromkeys(("step", "affects", "text"), pl.String)
    return pl.DataFrame(found, schema=schema, orient="row").unique(
        "text", keep="first", maintain_order=True
    )


def page_one_cautions(study: Study) -> list[str]:
    """The doubts that could change the baseline's cost or verdict."""
    return rows(study, BASELINE).drop_nulls("affects")["text"].to_list()
