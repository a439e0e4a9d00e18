"""Everything that the report says, in order, as blocks that each output format only lays out."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from audit_lib.files import Cache
from audit_lib.measure.captures import Capture
from audit_lib.present.figures import figure, kind_label
from audit_lib.present.page import Assumption, Exhibit, Page
from audit_lib.present.report import blocks, items, proposal, summary
from audit_lib.present.report.blocks import WORDS, Block
from audit_lib.roadmap.study import Study

_EVIDENCE_ORDER = ("cost", "load", "timeline", "kernels", "experts", "scope")
_PROPOSALS_CHART = "speed"


@dataclass(frozen=True)
class Report:
    """`own` are the consultant's charts and tables, by the place that they go to."""

    study: Study
    pages: Mapping[str, Page]
    results: Mapping[str, Any]
    own: Mapping[str, Mapping[str, Exhibit]]
    cache: Cache
    mask: Callable[[Any], Any] | None

    @cached_property
    def entries(self) -> list[items.Entry]:
        return items.entries(self.study.judged, self.study.notes, self.study.params.currency)

    @cached_property
    def is_proposal(self) -> bool:
        """With nothing measured there is nothing to audit, but a deployment can be sized."""
        measured = any(self.pages[step].measured for step in ("load", "timeline", "kernels"))
        held = any(self.results[key] for key in ("points", "roadmap")) or measured
        return self.pages["scope"].measured and not (held or self.pages["experts"].measured)

    def content(self) -> dict[str, Any]:
        """Unmasked, but for the charts, whose labels are masked before they are drawn."""
        params, results = self.study.params, self.results
        first = self._page_one()
        said = set(blocks.texts_in(first))
        rest = self._proposal(said) if self.is_proposal else self._audit(said)
        asked = [(one["text"], one["answer"]) for one in results["scope"]["questions"]]
        rest = [
            *blocks.section(WORDS("titles.questions"), "questions", blocks.bullets(asked)),
            *blocks.section(WORDS("titles.own"), "own", self._own("summary")),
            *rest,
        ]
        terms = _terms(first)
        later = [term for term in _terms(rest) if term not in terms]
        explained = " ".join(f"{term}: {meaning}." for term, meaning in terms)
        kind = "proposal" if self.is_proposal else "audit"
        customer = f"For {params.customer}, " if params.customer else ""
        return {
            "title": WORDS(f"titles.{kind}", name=params.name),
            "byline": f"{customer}{results['finished'][:10]}",
            "synthetic": results["synthetic"],
            "page_one": [*first, *blocks.paragraph(explained, WORDS("page_one.terms"), "small")],
            "body": [*rest, *self._method(later), *self._unmeasured(), *self._files()],
            "colophon": f"Run {results['run_id']}, sglang-audit {results['tool_version']}.",
        }

    def _page_one(self) -> list[Block]:
        results, scope = self.results, self.pages["scope"]
        if self.is_proposal:
            chart = scope.exhibits.get(_PROPOSALS_CHART, lambda: None)()
            core = proposal.page_one(results, scope, self._draw(chart, "speed") if chart else [])
        else:
            diagnosis, setup = self.study.judged.diagnosis, self.study.measured().setup
            core = summary.page_one(results, diagnosis, self.entries, setup, scope, self._draw)
        return [
            *blocks.aside("synthetic", WORDS("page_one.synthetic") if results["synthetic"] else ""),
            *blocks.aside("first", results["scope"]["research_gate"]),
            *core,
            *blocks.judgements(self.study.notes.on("summary")),
        ]

    def _proposal(self, said: set[str]) -> list[Block]:
        confirm = [block for one in self.pages["scope"].missing for block in blocks.capture(one)]
        plan = self._step("scope", said) + self._step("roadmap", said)
        plan += [*blocks.headed(WORDS("plans.confirm"), confirm), *proposal.launch(self.results)]
        changes = items.roadmap(self.entries, self.study.judged, ()) if self.entries else []
        return [
            *blocks.section(WORDS("titles.plan"), "plan", plan),
            *blocks.section(WORDS("titles.roadmap"), "roadmap", changes),
            *self._sections(_EVIDENCE_ORDER[:-1], said),
        ]

    def _audit(self, said: set[str]) -> list[Block]:
        sized = (
            proposal.against_roadmap(self.results)
            + self._step("scope", said)
            + proposal.launch(self.results)
            if proposal.is_advised(self.results)
            else []
        )
        evidence = blocks.section(WORDS("titles.sized"), "plan", sized)
        evidence += self._sections(_EVIDENCE_ORDER[:-1] if sized else _EVIDENCE_ORDER, said)
        drawn = {block["anchor"] for block in evidence if block["block"] == "exhibit"}
        changes = blocks.judgements(self.study.notes.on("roadmap"))
        changes += items.roadmap(self.entries, self.study.judged, drawn) + self._own("roadmap")
        return [
            *blocks.section(WORDS("titles.roadmap"), "roadmap", changes),
            *blocks.section(WORDS("titles.limit"), "limit", self._limit(said)),
            *evidence,
        ]

    def _limit(self, said: set[str]) -> list[Block]:
        verdict = self.study.judged.diagnosis.verdict
        settle = blocks.capture(verdict.settle) if verdict.settle else []
        return [
            *blocks.aside("answer", verdict.headline),
            *blocks.bullets(verdict.reasons),
            *blocks.paragraph(verdict.next_constraint and verdict.next_reason, WORDS("limit.next")),
            *blocks.aside("caution", lines=[one for one in verdict.doubts if one not in said]),
            *blocks.headed(WORDS("limit.settle"), settle),
        ]

    def _sections(self, steps: Sequence[str], said: set[str]) -> list[Block]:
        parts = (blocks.section(WORDS(f"titles.{s}"), s, self._step(s, said)) for s in steps)
        return [block for part in parts for block in part]

    def _step(self, step: str, said: set[str]) -> list[Block]:
        """A step's evidence, without the sentences that were already `said`."""
        page, notes = self.pages[step], blocks.judgements(self.study.notes.on(step))
        if not page.measured or step == "roadmap":
            return notes + self._own(step)
        cited, drawn = {entry.anchor for entry in self.entries}, []
        for name, build in page.exhibits.items():
            exhibit = None if self.is_proposal and name == _PROPOSALS_CHART else build()
            anchor = f"{step}-{name}"
            if exhibit and exhibit.rows.height and (exhibit.in_report or anchor in cited):
                drawn += self._draw(exhibit, anchor)
        titles = {f"{one['title']}." for one in drawn}
        said.update(titles)
        first, *more = blocks.sentences(page.answer)
        # Only the last sentences can go, since a later one may refer to an earlier.
        while more and more[-1] in titles:
            more.pop()
        found = [
            *blocks.aside("answer", "" if first in titles and not more else first),
            *blocks.paragraph(" ".join(more)),
            *blocks.bullets(one for one in page.findings if one not in said),
            *notes,
            *blocks.aside("caution", lines=[one for one in page.cautions if one not in said]),
        ]
        said.update(blocks.texts_in(found))
        return found + drawn + self._own(step)

    def _draw(self, exhibit: Exhibit, anchor: str) -> list[Block]:
        return blocks.exhibit(figure(exhibit, self.cache, self.mask), anchor)

    def _own(self, place: str) -> list[Block]:
        return [
            block | {"reading": WORDS("own.mark", reading=exhibit.reading).strip()}
            for number, exhibit in enumerate(self.own.get(place, {}).values())
            for block in self._draw(exhibit, f"own-{place}-{number}")
        ]

    def _method(self, terms: Sequence[tuple[str, str]]) -> list[Block]:
        assumed: dict[str, Assumption] = {}
        for page in self.pages.values():
            for assumption in page.assumptions if page.measured else ():
                arguable = assumption.key or assumption.source.startswith("assumed")
                if arguable and all(assumption.name != one.name for one in assumed.values()):
                    assumed.setdefault(assumption.key or assumption.name, assumption)
        rows = [
            [one.name, one.value, WORDS["sources"].get(one.source, one.source)]
            for one in assumed.values()
        ]
        topics = ("cost", "basis") if self.is_proposal else ("cost", "basis", "cash")
        table = blocks.table(WORDS["method"]["assumption_headings"], rows)
        glossary = blocks.bullets((f"{term}:", f"{meaning}.") for term, meaning in terms)
        body = [block for topic in topics for block in blocks.paragraph(WORDS(f"method.{topic}"))]
        body += blocks.headed(WORDS("method.assumptions"), table)
        body += blocks.headed(WORDS("method.terms"), glossary)
        return blocks.section(WORDS("titles.method"), "method", body)

    def _unmeasured(self) -> list[Block]:
        """A proposal's reader has no server to capture anything from."""
        if self.is_proposal:
            return []
        wanted: dict[str, Capture] = {}
        for one in (
            one for step in ("roadmap", *_EVIDENCE_ORDER) for one in self.pages[step].missing
        ):
            wanted.setdefault(one.what.split(",")[0], one)
        settle = self.study.diagnosis().verdict.settle
        captures = [b for one in wanted.values() if one != settle for b in blocks.capture(one)]
        lacking = [
            text for step, text in WORDS["unmeasured"].items() if not self.pages[step].measured
        ]
        body = blocks.bullets([*lacking, *self.results["capture_cautions"]])
        body += blocks.headed(WORDS("titles.captures"), captures) if body else captures
        return blocks.section(WORDS("titles.unmeasured"), "unmeasured", body)

    def _files(self) -> list[Block]:
        used, faults = defaultdict(list), defaultdict(list)
        for file in self.results["files"]:
            if file["kind"]:
                name = file["file"] if self.mask else PurePath(file["file"]).name
                variant = file["variant"] if len(self.study.variants) > 1 else ""
                used[variant, kind_label(file["kind"])].append(name)
            problem = file["problem"] and WORDS("files.left_out", problem=file["problem"])
            for fault in [problem] if problem else file["warnings"]:
                faults[fault].append(file["file"])
        read = [[*key, _some(names, 3)] for key, names in used.items()]
        spoilt = [[_some(list(dict.fromkeys(names)), 30), why] for why, names in faults.items()]
        body = blocks.table(WORDS["files"]["headings"], read)
        body += blocks.headed(
            WORDS("files.faults"), blocks.table(WORDS["files"]["fault_headings"], spoilt)
        )
        return blocks.section(WORDS("titles.files"), "files", body)


def _terms(part: Sequence[Block]) -> list[tuple[str, str]]:
    """The terms that these blocks use, with their meanings."""
    text = " ".join(blocks.texts_in([one for one in blocks.walk(part) if one["block"] != "code"]))
    return [
        (term, means) for term, (sign, means) in WORDS["terms"].items() if re.search(sign, text)
    ]


def _some(names: list[str], most: int) -> str:
    more = f" and {len(names) - most + 1:,} more" if len(names) > most else ""
    return ", ".join(names[: most - 1] if more else names) + more
