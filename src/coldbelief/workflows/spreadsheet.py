"""CSV files whose text stays text when a spreadsheet opens them."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from coldbelief.files import write_atomically

# A spreadsheet that expects semicolons starts new cells, and new lines, in the middle of ours.
_BEFORE_FORMULA = re.compile(r"""^(?![+-]?[\d.]+$)(?=\s*[=+@-]|[\t\r])|(?<=[;\t\r\n])(?=[ "]*[=+@-])""")
_ADDED_APOSTROPHE = re.compile(r"""^'(?=\s*[=+@-]|[\t\r])|(?<=[;\t\r\n])'(?=[ "]*[=+@-])""")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that would start a formula gets an apostrophe before it."""
    text = table.select_dtypes(exclude="number")
    inert = table.assign(**{name: text[name].map(_inert) for name in text}).rename(columns=_inert)
    write_atomically(path, inert.to_csv(index=False, lineterminator="\n").encode(errors="backslashreplace"))


def read_csv(path: Path) -> pd.DataFrame:
    """Read a file that `write_csv` wrote, with every cell as the text that it was given."""
    table = pd.read_csv(path, dtype=object, keep_default_na=False)
    return table.replace(_ADDED_APOSTROPHE, "", regex=True).rename(columns=partial(_ADDED_APOSTROPHE.sub, ""))


def _inert(cell: Any) -> Any:
    return _BEFORE_FORMULA.sub("'", cell) if isinstance(cell, str) else cell
