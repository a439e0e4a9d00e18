"""Executed notebooks as HTML that opens offline and without Jupyter: the working papers."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from audit_lib.files import write_whole
from audit_lib.present.html import render
from audit_lib.present.steps import STEPS

_SHOWN = ["text/html", "image/svg+xml", "image/png", "image/jpeg", "text/markdown", "text/plain"]
_WIDGET = "application/vnd.jupyter.widget-view+json"


def paper_of(notebook: Path) -> Path:
    return notebook.parent / "papers" / f"{notebook.stem}.html"


def write_papers(folder: Path) -> None:
    """One page for each notebook in a run's folder."""
    notebooks = sorted(folder.glob("*.ipynb"))
    others = [paper_of(other).name for other in notebooks]
    for path in notebooks:
        body = body_of(path.read_bytes())
        page = render("paper.html", name=path.stem, run=folder, body=body, others=others)
        write_whole(paper_of(path), page)


@lru_cache(maxsize=len(STEPS))
def body_of(executed: bytes) -> str:
    """A notebook's cells as HTML. A widget needs a kernel, and is left out."""
    import nbformat

    notebook = nbformat.reads(executed, as_version=4)  # type: ignore[no-untyped-call]
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [one for one in cell.outputs if _WIDGET not in one.get("data", {})]
    return str(_exporter().from_notebook_node(notebook)[0])


@cache
def _exporter() -> Any:
    """HTMLExporter would parse its own output again, which takes as long as all the rest."""
    from nbconvert import TemplateExporter
    from nbconvert.filters import Highlight2HTML
    from traitlets.config import Config

    return TemplateExporter(  # type: ignore[no-untyped-call]
        config=Config({"NbConvertBase": {"display_data_priority": _SHOWN}}),
        template_name="basic",
        template_file="index.html.j2",
        filters={"highlight_code": Highlight2HTML(pygments_lexer="ipython3")},  # type: ignore[no-untyped-call]
        optimistic_validation=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
