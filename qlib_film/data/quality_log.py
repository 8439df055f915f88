"""Irregular rows and files that a conversion or a check found, for its summary."""

from collections import Counter, defaultdict

import numpy as np

from qlib_film.errors import format_names


class DataQualityLog:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, example: str, count: int = 1) -> None:
        self.counts[kind] += count
        self.examples[kind].append(example)

    def add_rows(self, kind: str, code: str, dates: np.ndarray, mask: np.ndarray) -> None:
        if count := np.count_nonzero(mask):
            self.add(kind, f"{code} {dates[mask.argmax()]}", int(count))

    def merge(self, other: "DataQualityLog") -> None:
        self.counts.update(other.counts)
        for kind, examples in other.examples.items():
            self.examples[kind] += examples

    def format_lines(self) -> list[str]:
        # Skipped files and columns are listed at length, since the user may have meant to convert one of them.
        return [
            f"{kind}: {format_names(self.examples[kind], max_count=50 if 'skipped' in kind else 3)}"
            + f" ({count:,} rows)" * (count != len(self.examples[kind]))
            for kind, count in self.counts.items()
        ]
