"""The summary that a conversion prints."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qlib_film.data.quality_log import DataQualityLog
from qlib_film.errors import format_names


@dataclass(frozen=True)
class Summary:
    """The row counts cover the rows that this command wrote."""

    target: Path
    days: np.ndarray
    manifest: dict[str, Any]
    quality_log: DataQualityLog
    traded_row_count: int
    report_row_count: int
    added_day_count: int | None
    """None unless days were appended."""

    @property
    def stocks(self) -> list[str]:
        return self.manifest["stocks"]

    @property
    def indices(self) -> list[str]:
        return self.manifest["indices"]

    @property
    def pools(self) -> list[str]:
        return self.manifest["pools"]

    def __str__(self) -> str:
        is_append = self.added_day_count is not None
        lines = [
            f"{'Appended to' if is_append else 'Wrote'} {self.target}",
            f"  Stocks      {len(self.stocks):,}, with {self.traded_row_count:,} {'new ' * is_append}traded days",
            f"  Dates       {self.days[0]} to {self.days[-1]}, {len(self.days):,} trading days"
            + f", {self.added_day_count} of them new" * is_append,
        ]
        if self.traded_row_count:
            lines.append(f"  Reports     cover {self.report_row_count / self.traded_row_count:.1%} of the traded days")
        lines.append(f"  Pools       {format_names(self.pools, max_count=20)}")
        if weights := self.manifest["index_weights"]:
            lines.append(f"  Weights     {format_names(weights)}")
        lines.append(f"  Benchmarks  {format_names(self.indices)}")
        for name, timing in self.manifest["user_fields"].items():
            lines.append(
                f"  Own field   ${name}: --lag {timing['lag']} and --max-age {timing['max_age']}, in trading days; "
                f"the last row is dated {timing['last_date']}"
            )
        for quality, count in Counter(self.manifest["raw_prices"].values()).items():
            lines.append(f"  Raw prices  {quality} for {count:,} stocks whose files are already adjusted")
        if findings := self.quality_log.format_lines():
            lines += ["Irregular rows and files", *(f"  {line}" for line in findings)]
        return "\n".join(lines)
