"""One step of an audit, as its notebook sees it."""

from __future__ import annotations

import difflib
from typing import TYPE_CHECKING, Any

from audit_lib.engagement.jupyter import headless, status_line
from audit_lib.engagement.notes import own_item
from audit_lib.errors import AuditError
from audit_lib.params import BASELINE
from audit_lib.present.figures import figure, text_table
from audit_lib.present.html import Shown, shown
from audit_lib.present.page import Exhibit, Page
from audit_lib.words import Words

if TYPE_CHECKING:
    import pandas as pd

    from audit_lib.engagement.audit import Audit


_WORDS = Words(__file__, "step.toml")
_NOTHING = Shown("", "")


class Step:
    """Get one from `Audit.step`. Every chart and table has a name; `exhibits` lists them."""

    def __init__(self, audit: Audit, name: str, variant: str) -> None:
        self._audit = audit
        self._name = name
        self._variant = variant

    def __repr__(self) -> str:
        return f"Step {self._name!r} of {self._variant!r}: {', '.join(self.exhibits)}"

    @property
    def _page(self) -> Page:
        return self._audit._page(self._name, self._variant)

    @property
    def exhibits(self) -> list[str]:
        """The names that `show` and `table` take."""
        return list(self._page.exhibits)

    @property
    def measured(self) -> bool:
        """Whether the step has any evidence."""
        return self._page.measured

    def gather(self) -> Shown:
        """Capture what is missing from the live server, if there is one; say what still is."""
        with status_line(lengthy=True) as progress:
            cautions = self._audit._gather(self._name, self._variant, progress)
        with status_line() as progress:
            progress("Analysing the evidence")
            page = self._page
        if not page.measured:
            message = (
                "This step has no evidence yet, so the cells that need it show nothing. "
                "The audit goes on without it."
            )
        elif page.missing:
            message = "This step has evidence. More would sharpen it:"
        else:
            message = "This step has the evidence that it needs."
        text = "\n".join([message, *(capture.command for capture in page.missing), *cautions])
        return shown(text, "evidence", message=message, missing=page.missing, cautions=cautions)

    def show(self, name: str) -> Shown:
        """Draw one chart or table."""
        exhibit = self._exhibit(name)
        if exhibit is None:
            return self._remark(_WORDS[self._name].get(name) or _WORDS["nothing"])
        drawn = figure(exhibit, self._audit._inputs.home.cache)
        return shown(exhibit.title, "figure", figure=drawn, synthetic=self._audit.synthetic)

    def table(self, name: str) -> pd.DataFrame:
        """The unrounded rows behind a chart or table; empty without its evidence."""
        import pandas as pd

        exhibit = self._exhibit(name)
        return pd.DataFrame(exhibit.rows.to_dict(as_series=False) if exhibit else None)

    def explore(self, static: str) -> Any:
        """The step's interactive view. Where nobody is watching, the exhibit named `static`."""
        if headless():
            return self.show(static)
        if self._name == "roadmap":
            from audit_lib.present.projection import projection_widget

            return projection_widget(self._audit._study, self._variant) or self.show(static)
        explorer = self._page.explorer
        return explorer() if explorer else self.show(static)

    def assumptions(self) -> Shown:
        """What the step relies on, and the params key that changes each value."""
        rows = [[a.name, a.value, a.source, a.key or ""] for a in self._page.assumptions]
        if not rows:
            return self._remark("This step assumes nothing.")
        table = text_table(["Assumption", "Value", "Source", "Params key"], rows)
        drawn = {"title": "What this step relies on", "table": table, "reading": ""}
        text = "\n".join(f"{name}: {value}" for name, value, *_ in rows)
        return shown(text, "figure", figure=drawn, synthetic=False)

    def answer(self) -> Shown:
        """The computed answer to the step's question, and what to do next."""
        page, synthetic = self._page, self._audit.synthetic
        answer = shown(page.answer, "answer", page=page, notes=self._notes(), synthetic=synthetic)
        if predicted := self._audit._predicted():
            return Shown(f"{predicted.text}\n{answer.text}", predicted.html + answer.html)
        return answer

    def _notes(self) -> list[str]:
        study = self._audit._study
        lines = study.notes.on(self._name)
        if (self._name, self._variant) == ("roadmap", BASELINE):
            notes, judged = study.notes, study.judged
            for place, key in enumerate(judged.order, 1):
                if key in notes.added:
                    lines.append(f"Added in place {place}: {own_item(notes.added[key])}")
                if key in notes.moved:
                    lines.append(f"Moved {key} to place {place}: {notes.moved[key].reason}")
            lines += [f"Dismissed: {one['title']}. {one['reason']}" for one in judged.dismissed]
        return lines

    def _remark(self, message: str) -> Shown:
        """A step without evidence has said so once, in `gather`."""
        return shown(message, "message", message=message) if self.measured else _NOTHING

    def _exhibit(self, name: str) -> Exhibit | None:
        exhibits = self._page.exhibits
        if name not in exhibits:
            close = difflib.get_close_matches(name, exhibits, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(exhibits)}."
            raise AuditError(f"The step {self._name!r} has no exhibit {name!r}. {hint}")
        exhibit = exhibits[name]()
        return exhibit if exhibit and exhibit.rows.height else None
