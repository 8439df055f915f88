"""Collect the requests that fail, so that one stock cannot block the rest."""

from collections.abc import Iterator
from contextlib import contextmanager

from qlib_film.download.client import RequestFailed, RequestRefused
from qlib_film.errors import InputError, format_names

# This many unanswered queries in a row mean that the server is down.
MAX_CONSECUTIVE_FAILURES = 3


class FailureLog:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self._consecutive_count = 0

    @contextmanager
    def record(self, subject: str) -> Iterator[None]:
        """Log a RequestFailed under `subject` and continue."""
        try:
            yield
            self._consecutive_count = 0
        except RequestFailed as error:
            self.reasons[subject] = str(error)
            self._consecutive_count += not isinstance(error, RequestRefused)
            if self._consecutive_count >= MAX_CONSECUTIVE_FAILURES:
                raise InputError(f"{error}. What was fetched is kept; run the command again to continue.") from None

    def __str__(self) -> str:
        return format_names(f"{subject} ({reason})" for subject, reason in self.reasons.items())
