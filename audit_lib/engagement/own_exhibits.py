"""Charts and tables from the consultant's own cells, kept beside the notes for the report."""

import hashlib
import io
import json
import re
from typing import Any

import polars as pl

from audit_lib.engagement.inputs import Inputs
from audit_lib.errors import AuditError
from audit_lib.files import digest, write_whole
from audit_lib.params.notes import Notes, OwnExhibit
from audit_lib.present.charts.plot import title_of
from audit_lib.present.page import Chart, Exhibit, Table

_MOST_ROWS = 100
_EARLIER = "It was made from an earlier set of evidence than the rest of this report."


def store(inputs: Inputs, content: Any) -> dict[str, str]:
    """Returns the `file` and `evidence` of its entry. Files are named by content, and stay."""
    suffix, data = _as_file(content)
    name = f"{hashlib.sha256(data).hexdigest()[:24]}.{suffix}"
    write_whole(inputs.home.exhibits / name, data)
    return {"file": name, "evidence": _evidence(inputs)}


def own_exhibits(inputs: Inputs, notes: Notes) -> dict[str, dict[str, Exhibit]]:
    """By place in the report, then by name."""
    found: dict[str, dict[str, Exhibit]] = {}
    for name, own in notes.exhibits.items():
        found.setdefault(own.step, {})[name] = load(inputs, name, own)
    return found


def load(inputs: Inputs, name: str, own: OwnExhibit) -> Exhibit:
    path = inputs.home.exhibits / own.file
    if not path.is_file():
        raise AuditError(
            f"Your exhibit {name!r} was kept in {path}, which is gone. "
            f"Run its cell again, or call audit.remove_note({name!r})."
        )
    reading = f"{own.reading} {_EARLIER * (own.evidence != _evidence(inputs))}".strip()
    if path.suffix == ".json":
        return Chart(own.title, pl.DataFrame(), json.loads(path.read_bytes()), reading)
    rows = pl.read_parquet(path.read_bytes())
    return Table(own.title, rows, {c: _heading(c) for c in rows.columns}, reading, limit=_MOST_ROWS)


def _heading(column: str) -> str:
    """A column's name is spelt out as on a chart's axis. One that is already words is kept."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", column):
        return column
    return title_of(column) + " (ns)" * column.endswith("_ns")


def _evidence(inputs: Inputs) -> str:
    variants = inputs.params.variants().values()
    return digest([sorted(file.sha256 for file in inputs.files(one)) for one in variants])


def _as_file(content: Any) -> tuple[str, bytes]:
    """A chart is kept as Vega-Lite and drawn with the report, so that names in it are masked."""
    library = type(content).__module__.split(".")[0]
    if library in ("pandas", "polars"):
        rows = _from_pandas(content) if library == "pandas" else pl.DataFrame(_eager(content))
        if rows.is_empty():
            raise AuditError("This table has no rows, so the report would have nothing to show.")
        rows.write_parquet(buffer := io.BytesIO())
        return "parquet", buffer.getvalue()
    if library == "altair":
        import altair as alt

        with alt.data_transformers.disable_max_rows():
            return "json", json.dumps(content.to_dict(), default=str).encode()
    if hasattr(content, "vega_lite"):
        if content.vega_lite is None:
            raise AuditError("This chart has no rows, so the report would have nothing to show.")
        return "json", json.dumps(content.vega_lite, default=str).encode()
    raise AuditError(
        "An exhibit is a polars or pandas table, an Altair chart or one of audit_lib.charts "
        f"(got {type(content).__name__})."
    )


def _eager(table: Any) -> Any:
    return table.collect() if isinstance(table, pl.LazyFrame) else table


def _from_pandas(table: Any) -> pl.DataFrame:
    """An index is data unless it only numbers the rows."""
    numbered = not any(table.index.names) and table.index.dtype.kind == "i"
    flat = table.to_frame() if table.ndim == 1 else table
    flat = flat.reset_index(drop=numbered)
    flat = flat.astype(object).where(flat.notna(), None)
    columns = {
        " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name): values.tolist()
        for name, values in flat.items()
    }
    return pl.DataFrame(columns, strict=False)
