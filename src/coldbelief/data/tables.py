"""CSV, TSV and XLSX files as people save them, read as text."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from coldbelief.errors import InputError

SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
MAX_BYTES = 1_000_000_000
MAX_ROWS = 10_000_000
_HEADER_WITHIN = 50

Line = tuple[int, list[str]]
Reading = Callable[[bool], Iterator[Line]]
"""One way to read a file: a separator, or a sheet. Only the way that is chosen is read strictly."""


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def read_table(path: Path, expected: Iterable[str]) -> pd.DataFrame:
    """Stripped text cells, indexed by line number.

    The header is the first row that has one of the ``expected`` names, whatever the separator and whatever
    stands above it. Without such a row, it is the widest of the first rows.
    """
    wanted = {plain(name) for name in expected}
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit for tables, {MAX_BYTES:,} bytes.")
        readings = _sheets(path) if path.suffix.lower() == ".xlsx" else _separations(path)
        candidates = [
            ((not wanted.isdisjoint(map(plain, cells)), sum(map(bool, cells)), -number), cells, reading)
            for reading in readings
            for number, cells in _first_lines(reading)
        ]
        if not candidates:
            raise InputError(f"{path} is empty.")
        (_, _, minus_number), header, reading = max(candidates, key=lambda candidate: _rank(*candidate[0]))
        if path.suffix.lower() == ".xlsx" and any(
            cells == header and other is not reading for _, cells, other in candidates
        ):
            raise InputError(f"{path} has several sheets with the same columns. Put their rows in one sheet.")
        lines = [(number, cells) for number, cells in reading(True) if number > -minus_number and any(cells)]
    except (OSError, csv.Error, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read as a table: {getattr(error, 'strerror', None) or error}.") from error
    return _frame(path, header, lines)


def _rank(named: bool, width: int, earliness: int) -> tuple[int, ...]:
    # A row of one cell can be a title that happens to be a column's name.
    return (named, width > 1, earliness, width) if named else (named, width, earliness)


def _first_lines(reading: Reading) -> list[Line]:
    return list(islice((line for line in reading(False) if any(line[1])), _HEADER_WITHIN))


def _separations(path: Path) -> list[Reading]:
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""

    if text.count("\n") > MAX_ROWS:
        raise InputError(f"{path} has more lines than the limit for tables, {MAX_ROWS:,}.")

    def separated_by(separator: str) -> Reading:
        def lines(strict: bool) -> Iterator[Line]:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
            for cells in reader:
                if strict and any(_holds_a_row(cell, separator, len(cells)) for cell in cells if "\n" in cell):
                    raise csv.Error(f"a quotation mark before line {reader.line_num} is never closed")
                yield reader.line_num, [cell.strip() for cell in cells]

        return lines

    return [separated_by(separator) for separator in ",;\t|"]


def _holds_a_row(cell: str, separator: str, width: int) -> bool:
    """Whether a quoted cell of several lines has swallowed a line of the table."""
    return any(line.count(separator) >= width - 1 for line in cell.splitlines()[1:])


def _sheets(path: Path) -> list[Reading]:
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
    return [lines_of(sheet) for sheet in book.worksheets]


def _frame(path: Path, header: list[str], lines: list[Line]) -> pd.DataFrame:
    lines = [(number, cells) for number, cells in lines if cells != header]
    if not lines:
        raise InputError(f"{path} has a header but no rows.")
    kept = [index for index, name in enumerate(header) if name]
    names = [header[index] for index in kept]
    if repeated := next((name for name, count in pd.Series(names).value_counts().items() if count > 1), None):
        raise InputError(f"{path} has two columns named {repeated!r}.")
    for number, cells in lines:
        if any(cells[kept[-1] + 1 :]):
            raise InputError(
                f"{path}, line {number}: there are more cells than the header has names (in R, use row.names=FALSE)."
            )
        cells += [""] * (len(header) - len(cells))
    rows = [[cells[index] for index in kept] for _, cells in lines]
    return pd.DataFrame(rows, [number for number, _ in lines], names, dtype=object)
