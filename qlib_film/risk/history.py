"""Estimate exposures, factor returns and specific risk, one day after another.

Each day's arithmetic uses only the stocks that traded, so neither later listings nor the division into blocks can
change its rounding.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from qlib_film.risk.covariance import compute_decay
from qlib_film.risk.regression import FactorRegression, compute_fitted_values
from qlib_film.risk.styles import STYLE_NAMES, compute_style_exposures, fill_log_size

FIRST_INDUSTRY = 1 + len(STYLE_NAMES)
DEFAULT_SPECIFIC_VARIANCE = 0.025**2
MIN_SPECIFIC_VARIANCE = 0.003**2
# Returns beyond the widest price limit come from listings and data errors.
MAX_RETURN = 0.21
# A new listing reaches its full regression weight after this many returns.
SEASONING_DAYS = 60
# A sample variance reaches its full weight in the forecast at this share of a full history's weight.
FULL_COVERAGE = 0.25
# Bounds the degrees-of-freedom correction where there are hardly more stocks than factors.
MIN_RESIDUAL_SHARE = 0.25
# In units of the forecast variance; bounds one stock's effect on the regime scale.
MAX_SQUARED_SPECIFIC_RETURN = 50.0


@dataclass(frozen=True)
class EstimationSettings:
    """Half-lives are in trading days. The defaults were chosen on data up to 2019."""

    ridge: float = 0.5
    specific_half_life: float = 30
    specific_regime_half_life: float = 10
    specific_shrinkage: float = 0.35
    """The weight of the structural estimate in the specific variance of a stock with a full history."""
    specific_persistence: float = 0.8
    """The share of a log variance's distance from the cross-sectional mean that the forecast keeps."""


@dataclass(frozen=True)
class DailyInputs:
    """Arrays are (days, codes), NaN where a stock did not trade."""

    is_traded: np.ndarray
    returns: np.ndarray
    industries: np.ndarray
    size_proxy: np.ndarray
    descriptors: np.ndarray
    """Shape (days, STYLE_EXPRESSIONS, codes)."""


@dataclass(frozen=True)
class HistoryBlock:
    """The estimates of consecutive days, and the state from which the next day continues.

    A stock that does not trade keeps its last exposures. Industry 0 is "unclassified".
    """

    codes: np.ndarray
    factor_returns: np.ndarray
    """Shape (days, factors), from the first day of the calendar; NaN where a factor does not exist."""
    regime_sums: np.ndarray
    """The decayed sum of squared standardised specific returns, and of their weights."""
    styles: np.ndarray
    """Shape (days, styles, codes). The next three are (days, codes), and the rest (codes,)."""
    industries: np.ndarray
    specific_returns: np.ndarray
    specific_variances: np.ndarray
    caps: np.ndarray
    return_counts: np.ndarray
    squared_return_sums: np.ndarray
    unscaled_variances: np.ndarray

    @property
    def stop(self) -> int:
        """The calendar index after the block's last day."""
        return len(self.factor_returns)

    @property
    def start(self) -> int:
        return self.stop - len(self.styles)


_DAILY_FIELDS = ("styles", "industries", "specific_returns", "specific_variances")
_STATE_FIELDS = ("caps", "return_counts", "squared_return_sums", "unscaled_variances")


def make_initial_block() -> HistoryBlock:
    """Return a block without stocks or days."""
    return HistoryBlock(
        np.empty(0, str),
        np.empty((0, FIRST_INDUSTRY + 1)),
        np.ones(2),
        np.empty((0, len(STYLE_NAMES), 0), np.float16),
        np.empty((0, 0), np.int16),
        *np.empty((2, 0, 0), np.float32),
        *np.empty((4, 0)),
    )


def _resize(block: HistoryBlock, codes: list[str], kept_days: int, new_days: int, factor_count: int) -> HistoryBlock:
    """Return a copy with its last `kept_days` days and room for `new_days`. `codes` is sorted and has the block's."""
    columns, arrays = np.searchsorted(codes, block.codes), {}
    # Copying runs of adjacent columns avoids fancy indexing of the last axis, which is slow.
    bounds = np.flatnonzero(np.diff(columns, prepend=-2, append=-2) != 1).tolist() if len(columns) else [0]
    runs = [(slice(first, stop), slice(columns[first], columns[stop - 1] + 1)) for first, stop in pairwise(bounds)]
    for name in _DAILY_FIELDS + _STATE_FIELDS:
        values = getattr(block, name)
        fill_value = np.nan if name.startswith("specific") else 0
        if name in _DAILY_FIELDS:
            arrays[name] = np.full((kept_days + new_days, *values.shape[1:-1], len(codes)), fill_value, values.dtype)
            for source, target in runs:
                arrays[name][:kept_days, ..., target] = values[len(values) - kept_days :, ..., source]
        else:
            arrays[name] = np.zeros(len(codes))
            arrays[name][columns] = values
    padding = (0, new_days), (0, max(factor_count - block.factor_returns.shape[1], 0))
    factor_returns = np.pad(block.factor_returns, padding, constant_values=np.nan)
    return HistoryBlock(np.array(codes), factor_returns, block.regime_sums.copy(), **arrays)


class _Estimator:
    """Fills `block` in place. A `row` is an index into its daily arrays."""

    def __init__(self, block: HistoryBlock, settings: EstimationSettings) -> None:
        self.block, self.settings = block, settings
        self.decay = compute_decay(settings.specific_half_life)

    def update_exposures(self, row: int, stocks: np.ndarray, inputs: DailyInputs, day: int) -> None:
        block = self.block
        if row:
            block.styles[row], block.industries[row] = block.styles[row - 1], block.industries[row - 1]
        if not len(stocks):
            return
        descriptors = inputs.descriptors[day].take(stocks, axis=1)
        descriptors[0] = fill_log_size(descriptors[0], inputs.size_proxy[day, stocks])
        block.caps[stocks] = caps = np.exp(descriptors[0], dtype=np.float64)
        block.styles[row][:, stocks] = compute_style_exposures(descriptors, caps).astype(np.float16)
        classified = stocks[inputs.industries[day, stocks] >= 0]
        block.industries[row, classified] = inputs.industries[day, classified] + 1

    def regress_returns(self, row: int, stocks: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """Estimate the day's returns from the previous exposures. Return the coefficients of log specific variance."""
        block = self.block
        styles = block.styles[row - 1].take(stocks, axis=1).astype(np.float64)
        industries, caps = block.industries[row - 1, stocks].astype(np.intp), block.caps[stocks]
        counts = block.return_counts[stocks] = block.return_counts[stocks] + 1
        seasoning = np.minimum(counts / SEASONING_DAYS, 1) ** 2
        regression = FactorRegression(styles, industries, np.sqrt(caps) * seasoning, caps, self.settings.ridge)
        factor_returns = regression.fit(returns.clip(-MAX_RETURN, MAX_RETURN))
        residuals = returns - compute_fitted_values(factor_returns, styles, industries)
        active = np.flatnonzero(regression.is_active)
        block.factor_returns[block.start + row, active] = factor_returns[active]
        block.specific_returns[row, stocks] = residuals
        residual_share = max(1 - regression.parameter_count / len(stocks), MIN_RESIDUAL_SHARE)
        squares = np.minimum(residuals**2, MAX_RETURN**2) / residual_share
        standardized = np.minimum(squares / block.unscaled_variances[stocks], MAX_SQUARED_SPECIFIC_RETURN)
        block.regime_sums[:] *= compute_decay(self.settings.specific_regime_half_life)
        block.regime_sums[:] += standardized @ regression.weights / len(stocks), 1
        block.squared_return_sums[stocks] = self.decay * block.squared_return_sums[stocks] + squares
        return regression.fit(np.log(self.compute_sample_variances(stocks)[0]))

    def compute_sample_variances(self, stocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the exponentially weighted variances, and the share of a full history's weight that each has."""
        coverage = -np.expm1(np.log(self.decay) * self.block.return_counts[stocks])
        variances = self.block.squared_return_sums[stocks] * (1 - self.decay) / np.maximum(coverage, 1e-9)
        return np.maximum(variances, MIN_SPECIFIC_VARIANCE), coverage

    def update_specific_variances(self, row: int, stocks: np.ndarray, coefficients: np.ndarray | None) -> None:
        """Shrink each sample variance towards the value that the exposures predict, then towards the mean."""
        block = self.block
        structural = np.full(len(stocks), DEFAULT_SPECIFIC_VARIANCE)
        if coefficients is not None:
            styles = block.styles[row].take(stocks, axis=1).astype(np.float64)
            structural = np.exp(compute_fitted_values(coefficients, styles, block.industries[row, stocks]))
        variances, coverage = self.compute_sample_variances(stocks)
        sample_weights = (1 - self.settings.specific_shrinkage) * np.minimum(coverage / FULL_COVERAGE, 1)
        shrunk = structural + sample_weights * (variances - structural)
        if len(stocks):
            logs = np.log(shrunk.clip(MIN_SPECIFIC_VARIANCE, MAX_RETURN**2))
            deviations = self.settings.specific_persistence * (logs - logs.mean())
            block.unscaled_variances[stocks] = np.exp(logs.mean() + deviations)
        scaled = block.unscaled_variances * (block.regime_sums[0] / block.regime_sums[1])
        block.specific_variances[row] = np.where(block.caps > 0, np.maximum(scaled, MIN_SPECIFIC_VARIANCE), np.nan)


def extend_block(
    previous: HistoryBlock, start: int, codes: list[str], inputs: DailyInputs, settings: EstimationSettings
) -> HistoryBlock:
    """Return the block from day `start` to the end of `inputs`, which begin at `previous.stop`."""
    kept_days = max(previous.stop - start, min(previous.stop, 1))
    industry_count = 2 + int(np.nan_to_num(inputs.industries, nan=-1).max(initial=-1))
    block = _resize(previous, codes, kept_days, len(inputs.returns), FIRST_INDUSTRY + industry_count)
    estimator = _Estimator(block, settings)
    for day, returns in enumerate(inputs.returns):
        row, traded = kept_days + day, np.flatnonzero(inputs.is_traded[day])
        sample = np.flatnonzero(np.isfinite(returns) & (block.caps > 0))
        coefficients = estimator.regress_returns(row, sample, returns[sample].astype(float)) if len(sample) else None
        estimator.update_exposures(row, traded, inputs, day)
        estimator.update_specific_variances(row, traded, coefficients)
    return replace(block, **{name: getattr(block, name)[start - block.start :] for name in _DAILY_FIELDS})
