"""CSV files that are safe to open in a spreadsheet."""

from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` without its index. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    The byte order mark makes Excel read the file as UTF-8.
    """
    table.map(_escape_formula).rename(columns=_escape_formula).to_csv(path, index=False, encoding="utf-8-sig")
