"""The factor engine: Qlib's expressions, cross-sectional operators and libraries. See docs/expressions.md."""

from qlib_film.expressions.frames import evaluate_expressions
from qlib_film.expressions.libraries import LIBRARIES, get_library
from qlib_film.expressions.panels import (
    check_expressions,
    evaluate_panel,
    evaluate_rows,
    get_required_fields,
    is_category,
    is_market_wide,
)

__all__ = [
    "LIBRARIES",
    "check_expressions",
    "evaluate_expressions",
    "evaluate_panel",
    "evaluate_rows",
    "get_library",
    "get_required_fields",
    "is_category",
    "is_market_wide",
]
