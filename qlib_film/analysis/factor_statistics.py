"""The statistics of one factor."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from qlib_film.analysis.factor_samples import Controls, FactorSamples, Groups
from qlib_film.stats import correlation
from qlib_film.stats.correlation import RankedValues
from qlib_film.stats.metrics import QUINTILES
from qlib_film.stats.regression import compute_residuals


@dataclass(frozen=True)
class FactorStatistics:
    daily: pd.DataFrame
    """By signal day: IC, Rank IC, Turnover of the long side, Autocorrelation and Coverage."""
    quintile_returns: pd.DataFrame
    """By signal day: the mean return of the buyable stocks of quintiles 1 to 5, less that of all five."""
    direction: int
    """1 if the mean Rank IC is not negative, so that quintile 5 is the long side; else -1."""
    rank_ic_by_horizon: pd.Series
    rank_ic_by_group: dict[str, pd.Series]
    control_correlations: pd.Series
    residual_rank_ic: pd.Series
    """One value per control day."""

    def _get_extreme_returns(self, direction: int) -> pd.Series:
        """Return each day's highest non-empty quintile for `direction` 1, and its lowest for -1."""
        return self.quintile_returns.iloc[:, ::direction].ffill(axis=1).iloc[:, -1]

    @property
    def long_excess(self) -> pd.Series:
        return self._get_extreme_returns(self.direction)

    @property
    def long_short(self) -> pd.Series:
        return self.long_excess - self._get_extreme_returns(-self.direction)


@dataclass(frozen=True)
class FactorEvaluator:
    samples: FactorSamples
    groups: dict[str, Groups]
    controls: Controls
    horizon: int
    earlier_samples: np.ndarray
    """`samples.find_earlier_samples(horizon)`."""

    def compute_statistics(self, name: str, values: np.ndarray) -> FactorStatistics:
        samples, day_starts = self.samples, self.samples.day_starts
        factor, returns = correlation.rank_values(values, day_starts), samples.returns[self.horizon]
        rank_ic = pd.DataFrame({h: factor.correlate_ranks(ranked)[:, 0] for h, ranked in samples.returns.items()})
        direction = -1 if rank_ic[self.horizon].mean() < 0 else 1
        quintiles = factor.assign_quantiles(QUINTILES)
        earlier_ranks = np.append(factor.ranks, np.float32(np.nan)).take(self.earlier_samples)
        with np.errstate(invalid="ignore"):
            coverage = factor.counts / np.diff(day_starts)
        daily = {
            "IC": correlation.compute_daily_pearson_ic(values, returns.values, day_starts),
            "Rank IC": rank_ic[self.horizon].to_numpy(),
            "Turnover": self._compute_turnover(self._select_long_side(quintiles, factor, direction)),
            "Autocorrelation": correlation.compute_daily_pearson_ic(factor.ranks, earlier_ranks, day_starts),
            "Coverage": coverage,
        }
        by_group = {
            kind: pd.DataFrame(factor.correlate_ranks(returns, groups.indices, len(groups.names)), columns=groups.names)
            for kind, groups in self.groups.items()
        }
        return FactorStatistics(
            pd.DataFrame(daily, samples.dates),
            self._compute_quintile_returns(quintiles, returns.values),
            direction,
            rank_ic.mean(),
            {kind: table.mean() for kind, table in by_group.items()},
            *self._compare_with_controls(name, factor),
        )

    def _compute_quintile_returns(self, quintiles: np.ndarray, returns: np.ndarray) -> pd.DataFrame:
        """Quintiles are formed on the signal day. Stocks that cannot be bought on the entry day are then left out."""
        groups = np.where(self.samples.can_buy, quintiles, np.int16(-1))
        sums, counts = correlation.sum_within_days(returns, self.samples.day_starts, groups, QUINTILES)
        with np.errstate(invalid="ignore"):
            excess = sums / counts - sums.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
        return pd.DataFrame(excess, self.samples.dates, range(1, QUINTILES + 1))

    def _select_long_side(self, quintiles: np.ndarray, factor: RankedValues, direction: int) -> np.ndarray:
        """Return a mask of each day's highest non-empty quintile for `direction` 1, or its lowest for -1."""
        _, counts = correlation.sum_within_days(factor.ranks, factor.day_starts, quintiles, QUINTILES)
        best_first = np.arange(QUINTILES, dtype=np.int16)[::-direction]
        long_quintiles = best_first[(counts[:, best_first] > 0).argmax(axis=1)]
        return quintiles == np.repeat(long_quintiles, np.diff(factor.day_starts))

    def _compute_turnover(self, is_long: np.ndarray) -> np.ndarray:
        """Return each day's share of the long side that was not on it `horizon` days earlier."""
        is_new = ~np.append(is_long, False).take(self.earlier_samples)
        groups = is_long.astype(np.int16) - np.int16(1)
        new_counts, counts = correlation.sum_within_days(is_new.astype(np.float32), self.samples.day_starts, groups, 1)
        turnover, lag = np.full(len(counts), np.nan), self.horizon
        is_defined = (counts[lag:, 0] > 0) & (counts[:-lag, 0] > 0)
        np.divide(new_counts[lag:, 0], counts[lag:, 0], out=turnover[lag:], where=is_defined)
        return turnover

    def _compare_with_controls(self, name: str, factor: RankedValues) -> tuple[pd.Series, pd.Series]:
        """Return the mean rank correlation with each control but `name`, and the residual's daily Rank IC."""
        controls, day_starts = self.controls, self.controls.day_starts
        columns = [index for index, control in enumerate(controls.names) if control != name]
        ranks = correlation.rank_values(factor.values[controls.samples], day_starts).compute_centred_ranks()
        correlations = {
            controls.names[index]: correlation.compute_daily_pearson_ic(ranks, controls.ranks[:, index], day_starts)
            for index in columns
        }
        industries = self.groups["industry"].indices[controls.samples] if "industry" in self.groups else None
        residuals = np.empty(len(ranks))
        for start, stop in pairwise(day_starts.tolist()):
            categories = None if industries is None else industries[start:stop]
            residuals[start:stop] = compute_residuals(
                ranks[start:stop], controls.ranks[start:stop, columns], categories
            )
        returns = self.samples.returns[self.horizon].values[controls.samples]
        residual_rank_ic = correlation.compute_daily_rank_ic(residuals, returns, day_starts)
        return pd.DataFrame(correlations).mean(), pd.Series(residual_rank_ic)
