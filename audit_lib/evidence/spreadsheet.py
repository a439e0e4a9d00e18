"""Excel and OpenDocument workbooks. Each sheet is read as the CSV that it would be saved as."""

import io
import zipfile
from collections.abc import Callable, Iterator

from audit_lib.errors import EvidenceError
from audit_lib.evidence import limits
from audit_lib.evidence.record import Record
from audit_lib.evidence.source import Rewritten, Source
from audit_lib.words import Words

WORDS = Words(__file__)

_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_PARTS = (b"xl/workbook", b"xl/worksheets", b"xl/theme", b"opendocument.spreadsheet")


def recognises(source: Source) -> bool:
    head = source.raw_head
    return head.startswith(_XLS) or (head.startswith(_ZIP) and any(one in head for one in _PARTS))


def read(source: Source, read_csv: Callable[[Source], list[Record]]) -> list[Record]:
    from audit_lib.evidence.benchmark import Benchmark, typed

    sheets = dict(_sheets(source))
    records: list[Record] = []
    tables, problems = [], []
    for title, text in sheets.items():
        sheet = Rewritten(source, text)
        try:
            found = read_csv(sheet)
        except EvidenceError as error:
            problems.append(error)
            tell = source.doubt if typed.recognises(sheet) else source.warn
            tell(WORDS("files.sheet_left_out", title=repr(title), error=error))
            continue
        source.take_warnings(sheet, f"Sheet {title!r}: " if len(sheets) > 1 else "")
        records += [one for one in found if not isinstance(one, Benchmark)]
        tables += [(title, list(one.runs)) for one in found if isinstance(one, Benchmark)]
    if tables:
        records.insert(0, Benchmark(file=source.name, runs=tuple(typed.as_sweeps(tables, source))))
    if not records:
        raise problems[0] if problems else EvidenceError("The workbook is empty", "Save it again")
    return records


def _sheets(source: Source) -> Iterator[tuple[str, str]]:
    import fastexcel

    content = source.raw()
    try:
        if content.startswith(_ZIP):
            size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
            limits.check_unpacked(size, source.size_bytes)
            limits.check_in_memory(size)
        book = fastexcel.read_excel(content)
        for title in book.sheet_names:
            sheet = book.load_sheet(title, header_row=None, skip_rows=0, dtypes="string")
            if sheet.visible == "visible" and sheet.height and sheet.width:
                yield title, sheet.to_polars().write_csv(include_header=False)
    except (fastexcel.FastExcelError, zipfile.BadZipFile):
        raise EvidenceError(
            "The workbook is damaged, protected by a password, or not a spreadsheet",
            "Save it again as .xlsx or CSV",
        ) from None
