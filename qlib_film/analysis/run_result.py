"""A recorded run, read back for reports. Runs with only Qlib's own records have fewer parts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from qlib.workflow.recorder import Recorder

from qlib_film.analysis.portfolio import summarise_portfolio
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from qlib_film.qlib_adapter import load_artifact
from qlib_film.stats import metrics
from qlib_film.tracking.artifacts import load_plain_config

# Handlers differ on a few rows, such as a stock's suspended days.
_MIN_COMMON_ROW_SHARE = 0.98
_EXCESS_COLUMNS = {
    "Excess": "Return",
    "IR": "IR",
    "Excess drawdown": "Max Drawdown",
    "Tracking error": "Tracking Error",
}


@dataclass
class RunResult:
    name: str
    recorder: Recorder
    data: Path | None = None

    def load(self, path: str) -> Any:
        """Return the artifact at `path`, or None if the run has none."""
        exists = path in self.recorder.list_artifacts(path.rpartition("/")[0] or None)
        return load_artifact(self.recorder, path) if exists else None

    @cached_property
    def task(self) -> dict[str, Any]:
        return self.load("task") or {}

    @cached_property
    def config(self) -> dict[str, Any]:
        return load_plain_config(self.recorder) if "config" in self.recorder.list_artifacts() else {}

    @cached_property
    def data_path(self) -> Path | None:
        given = self.data or self.config.get("qlib_init", {}).get("provider_uri")
        path = given.get("day") if isinstance(given, dict) else given
        return Path(path).expanduser() if path else None

    @cached_property
    def reader(self) -> QlibDataReader | None:
        return QlibDataReader(self.data_path) if self.data_path and (self.data_path / "calendars").is_dir() else None

    @cached_property
    def scores(self) -> pd.Series:
        if (scores := self.load("pred.pkl")) is None or self.load("label.pkl") is None:
            raise InputError(f"Run {self.name} has no scores and labels. Add SignalRecord to its workflow.")
        return scores.iloc[:, 0].dropna().reorder_levels(["datetime", "instrument"]).sort_index()

    @cached_property
    def returns(self) -> pd.Series:
        labels = self.load("label.pkl").iloc[:, 0].reorder_levels(["datetime", "instrument"])
        return labels.reindex(self.scores.index)

    @cached_property
    def daily(self) -> pd.DataFrame:
        return metrics.compute_daily_ic(self.scores, self.returns)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """RankingRecord's table."""
        table = self.load("ranking/summary.pkl")
        return pd.DataFrame({"ensemble": metrics.summarise_ic(self.daily)}).T if table is None else table

    @cached_property
    def account(self) -> pd.DataFrame | None:
        return self.load("portfolio_analysis/report_normal_1day.pkl")

    @cached_property
    def execution(self) -> pd.DataFrame | None:
        return self.load("portfolio_analysis/execution.pkl")

    @property
    def has_legacy_backtest(self) -> bool:
        """Whether release 0.2.0 or Qlib's own PortAnaRecord ran the backtest.

        Their benchmark earns no dividends and starts a day before the portfolio, so their excess return is wrong.
        """
        return self.account is not None and self.execution is None

    @cached_property
    def facts(self) -> dict[str, float]:
        """RankingRecord's figures that have one value per run."""
        return self.load("ranking/facts.pkl") or {}

    @property
    def handler_config(self) -> dict[str, Any]:
        """Empty where the task holds a ready dataset or handler, as Qlib allows."""
        dataset = self.task.get("dataset")
        handler = dataset.get("kwargs", {}).get("handler") if isinstance(dataset, dict) else None
        return handler if isinstance(handler, dict) else {}

    @property
    def pool(self) -> str:
        pool = self.handler_config.get("kwargs", {}).get("instruments")
        return pool if isinstance(pool, str) else "own pool"

    @property
    def refits(self) -> bool:
        """Whether the task's model takes another as its `model` option, to fit it once per window."""
        model = self.task.get("model")
        return isinstance(model, dict) and isinstance(model.get("kwargs", {}).get("model"), dict)

    @cached_property
    def row(self) -> dict[str, Any]:
        """The run's row of results.csv."""
        row = self.summary.loc["ensemble"].to_dict() | {"Days": len(self.daily)}
        seeds = self.summary.loc[self.summary.index.str.startswith("seed"), "Rank IC"]
        row |= {"Seeds": len(seeds) or np.nan, "Seed Rank IC Mean": seeds.mean(), "Seed Rank IC Std": seeds.std()}
        if self.account is not None:
            portfolio = summarise_portfolio(self.account)
            prefix = "Legacy Net Excess" if self.has_legacy_backtest else "Net Excess"
            row |= {f"{prefix} {name}": portfolio[key] for key, name in _EXCESS_COLUMNS.items()}
        return row | self.facts

    def is_comparable_to(self, other: "RunResult") -> bool:
        """Return whether both were evaluated on the same stocks, days and returns."""
        pairs = pd.concat([self.returns.dropna(), other.returns.dropna()], axis=1)
        common = pairs.dropna().to_numpy()
        same_labels = np.allclose(common[:, 0], common[:, 1], atol=1e-5)
        return (
            self.daily.index.equals(other.daily.index)
            and len(common) >= _MIN_COMMON_ROW_SHARE * len(pairs)
            and same_labels
        )


def group_comparable_runs(runs: list[RunResult]) -> dict[str, list[RunResult]]:
    """Return the groups of comparable runs by title, each sorted by descending validation Rank IC.

    Runs without one come last, in the order given. No test figure affects the order.
    """
    groups: list[list[RunResult]] = []
    for run in runs:
        if group := next((group for group in groups if run.is_comparable_to(group[0])), None):
            group.append(run)
        else:
            groups.append([run])
    titled_groups = {}
    for number, group in enumerate(groups, 1):
        days = group[0].scores.index.unique("datetime")
        title = f"{f'Group {number}: ' * (len(groups) > 1)}{group[0].pool}, {days[0]:%F} to {days[-1]:%F}"
        titled_groups[title] = sorted(
            group, key=lambda run: -np.nan_to_num(run.facts.get("Valid Rank IC", np.nan), nan=-2)
        )
    return titled_groups
