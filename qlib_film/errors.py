"""InputError, and helpers that format its messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid user input. The message names the value and the fix."""


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` names with commas, and append the count of the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return (", ".join(texts[:max_count]) or "none") + rest


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return an error that gives the unknown name, the nearest match and the valid names."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Available: {format_names(choices, max_count=50)}.")
