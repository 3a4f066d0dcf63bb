"""CSV files whose text stays text when a spreadsheet opens them."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from coldbelief.files import write_atomically

_FORMULA = re.compile(r"(?![+-]?[\d.]+$)\s*[=+@-]|[\t\r]")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that would start a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    text = table.select_dtypes(exclude="number")
    content = table.assign(**{name: text[name].map(inert) for name in text}).to_csv(index=False, lineterminator="\n")
    write_atomically(path, content.encode(errors="backslashreplace"))
