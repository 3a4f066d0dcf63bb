"""CSV, TSV and XLSX files as people save them, read as text."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, groupby, islice, tee
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coldbelief.errors import InputError

SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
MAX_BYTES = 1_000_000_000
MAX_ROWS = 10_000_000
_HEADER_WITHIN = 50
_LINE = re.compile(r"[^\r\n]+(\r\n?|\n)?|\r\n?|\n")

Line = tuple[int, list[str]]
Reading = Callable[[bool], Iterator[Line]]
"""One way to read a file: a separator, or a sheet. Only the way that is chosen is read strictly."""


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def read_table(path: Path, expected: Iterable[str]) -> pd.DataFrame:
    """Stripped text cells, indexed by line number. ``attrs["reading"]`` is the separator, or the sheet's title.

    The header is the first of the rows that have the most ``expected`` names, whatever the separator and whatever
    stands above it, and a comment only if no other row has as many. Without such a row, it is the widest of the first
    rows. Of columns with one name, the first is kept, and ``attrs["repeated"]`` has the name if they differ.
    """
    wanted, is_workbook = {plain(name) for name in expected}, path.suffix.lower() == ".xlsx"
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit for tables, {MAX_BYTES:,} bytes.")
        readings = _sheets(path) if is_workbook else _separations(path)
        headers = [
            _Header(len(wanted & {plain(cell) for cell in cells if not cell.endswith(":")}), number, cells, name)
            for name, reading in readings.items()
            for number, cells in _first_lines(reading)
        ]
        if not headers:
            raise InputError(f"{path} is empty.")
        if is_workbook:
            tops = [max(own, key=_Header.rank) for _, own in groupby(headers, attrgetter("reading"))]
            best = max(tops, key=lambda top: (top.n_expected, len(top.names)))
            _refuse_rivals(path, [top.reading for top in tops if 2 * len(top.names & best.names) > len(best.names)])
        else:
            best = max(headers, key=_Header.rank)
        below = (line for line in readings[best.reading](True) if line[0] > best.number)
        table = _frame(path, best.cells, _data_lines(below, best.cells))
    except (OSError, csv.Error, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read as a table: {getattr(error, 'strerror', None) or error}.") from error
    table.attrs["reading"] = best.reading
    return table


class _Header(NamedTuple):
    """A row that may be the header."""

    n_expected: int
    number: int
    cells: list[str]
    reading: str

    def rank(self) -> tuple[int, ...]:
        # A row of one cell can be a title that happens to be a column's name.
        width = sum(map(bool, self.cells))
        is_comment = self.cells[0].startswith("#")
        if not self.n_expected:
            return 0, width, not is_comment, -self.number
        return self.n_expected, width > 1, not is_comment, -self.number, width

    @property
    def names(self) -> set[str]:
        return set(map(plain, filter(None, self.cells)))


def _data_lines(below: Iterator[Line], header: list[str]) -> Iterator[Line]:
    """Leave out empty rows and the header's repeats. In GDC's supplements, the header goes on to a row of codes."""
    lines = (line for line in below if any(line[1]) and line[1] != header)
    first = list(islice(lines, 2))
    n_of_header = max((place for place, (_, cells) in enumerate(first, 1) if "CDE_ID:" in cells[0]), default=0)
    return chain(first[n_of_header:], lines)


def _refuse_rivals(path: Path, sheets: list[str]) -> None:
    if len(sheets) > 1:
        raise InputError(
            f"{path} has several sheets with much the same columns: {', '.join(map(repr, sheets))}. "
            "Put their rows in one sheet."
        )


def _first_lines(reading: Reading) -> list[Line]:
    return list(islice((line for line in reading(False) if any(line[1])), _HEADER_WITHIN))


def _separations(path: Path) -> dict[str, Reading]:
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise InputError(f"{path} has more lines than the limit for tables, {MAX_ROWS:,}.")

    # Under a separator that is not the file's own, a whole line is one cell.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def separated_by(separator: str) -> Reading:
        parse = partial(csv.reader, delimiter=separator, skipinitialspace=True)

        def lines(strict: bool) -> Iterator[Line]:
            parsed, raw = tee(match[0] for match in _LINE.finditer(text))
            reader, last = parse(parsed), 0
            for cells in reader:
                record = list(islice(raw, reader.line_num - last))
                if strict and len(record) > 1 and _swallows_rows(parse(record, strict=True), separator):
                    raise csv.Error(f"a quotation mark in line {last + 1} is never closed")
                last = reader.line_num
                yield last, [cell.strip() for cell in cells]

        return lines

    is_from_write_table = re.match(r'"[^"]+" "', text)
    return {separator: separated_by(separator) for separator in (" " if is_from_write_table else ",;\t|")}


def _swallows_rows(record: Iterator[list[str]], separator: str) -> bool:
    """Whether a row of several lines is badly quoted, or has a cell that holds a line of the table and not of prose."""
    try:
        cells = next(record)
    except csv.Error:
        return True
    inner = (line for cell in cells for line in cell.splitlines()[1:])
    return any(line.count(separator) - line.count(f"{separator} ") >= len(cells) - 1 for line in inner)


def _sheets(path: Path) -> dict[str, Reading]:
    import openpyxl

    def lines_of(sheet: Any) -> Reading:
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
        return lambda strict: (
            (number, ["" if cell is None else str(cell).strip() for cell in cells])
            for number, cells in enumerate(sheet.iter_rows(values_only=True), 1)
        )

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise InputError(f"{path} unpacks to more than the limit for tables, {MAX_BYTES:,} bytes.")
    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    return {sheet.title: lines_of(sheet) for sheet in book.worksheets}


def _frame(path: Path, header: list[str], lines: Iterable[Line]) -> pd.DataFrame:
    kept = [index for index, name in enumerate(header) if name]
    names, numbers, values = [header[index] for index in kept], [], []
    for number, cells in lines:
        if any(cells[kept[-1] + 1 :]):
            raise InputError(
                f"{path}, line {number}: there are more cells than the header has names (in R, use row.names=FALSE)."
            )
        cells += [""] * (len(header) - len(cells))
        numbers.append(number)
        values += [cells[index] for index in kept]
    if not numbers:
        raise InputError(f"{path} has a header but no rows.")
    table = pd.DataFrame(np.array(values, object).reshape(-1, len(names)), numbers, names, dtype=object, copy=False)
    is_repeat = table.columns.duplicated()
    if not is_repeat.any():
        return table
    repeated = [name for name in table.columns[is_repeat].unique() if table[name].nunique(axis=1).max() > 1]
    table = table.loc[:, ~is_repeat]
    table.attrs["repeated"] = repeated
    return table
