"""Named expressions. A name is an alias, and may stand wherever its expression could."""

from qlib_film.errors import make_unknown_name_error
from qlib_film.expressions.libraries.alpha101 import ALPHA101
from qlib_film.expressions.libraries.alpha158 import ALPHA158
from qlib_film.expressions.libraries.extended import EXTENDED
from qlib_film.expressions.libraries.film import FILM_FEATURES, FILM_FUNDAMENTALS, VALUATION_RATIOS
from qlib_film.expressions.libraries.selection import SELECTION

LIBRARIES = {
    "film": FILM_FEATURES | FILM_FUNDAMENTALS,
    "extended": EXTENDED,
    "alpha158": ALPHA158,
    "alpha101": ALPHA101,
    "selection": SELECTION,
}
NAMED_EXPRESSIONS = {
    name: expression for library in (VALUATION_RATIOS, *LIBRARIES.values()) for name, expression in library.items()
}


def get_library(name: str) -> dict[str, str]:
    """Return a library's expressions by name."""
    if name.lower() not in LIBRARIES:
        raise make_unknown_name_error("library", name, LIBRARIES)
    return dict(LIBRARIES[name.lower()])
