"""The fundamental risk model's public interface. A day is a calendar index."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from qlib_film.market.reader import QlibDataReader
from qlib_film.risk.blas import limit_blas_threads
from qlib_film.risk.covariance import CovarianceForecaster, CovarianceSettings
from qlib_film.risk.history import DEFAULT_SPECIFIC_VARIANCE, FIRST_INDUSTRY, EstimationSettings, HistoryBlock
from qlib_film.risk.specific_correlation import CORRELATION_DAYS, compute_specific_loadings
from qlib_film.risk.store import HistoryStore
from qlib_film.risk.styles import STYLE_NAMES

MARKET, UNCLASSIFIED = "market", "unclassified"
# Daily volatilities assumed for a factor without history.
_MARKET_VOLATILITY, _STYLE_VOLATILITY, _INDUSTRY_VOLATILITY = 0.015, 0.002, 0.008
# A stock that has never traded is given this quantile of the day's specific variances.
_UNKNOWN_STOCK_QUANTILE = 0.9


@dataclass(frozen=True)
class RiskSnapshot:
    """The forecast made at one day's close, in daily variance. Factors are ordered market, styles, industries."""

    exposures: np.ndarray
    """Shape (codes, factors)."""
    factor_covariance: np.ndarray
    specific_variance: np.ndarray
    style_names: list[str]
    industry_names: list[str]
    specific_loadings: np.ndarray | None = None
    """Shape (days, codes). The product of two columns is those stocks' specific covariance; None means 0."""

    @property
    def factor_names(self) -> list[str]:
        return [MARKET, *self.style_names, *self.industry_names]

    def compute_variance(self, weights: np.ndarray) -> np.ndarray:
        """Return the daily variance of each portfolio in `weights`, shape (codes,) or (portfolios, codes)."""
        exposures = weights @ self.exposures
        return (exposures @ self.factor_covariance * exposures).sum(axis=-1) + self.compute_specific_variance(weights)

    def compute_specific_variance(self, weights: np.ndarray) -> np.ndarray:
        """Return the part of `compute_variance` that the factors do not explain."""
        if self.specific_loadings is None:
            return weights**2 @ self.specific_variance
        return ((weights @ self.specific_loadings.T) ** 2).sum(axis=-1) + weights**2 @ self._uncorrelated_variance

    @cached_property
    def _uncorrelated_variance(self) -> np.ndarray:
        loadings = np.asarray(self.specific_loadings)
        return (self.specific_variance - np.einsum("ij,ij->j", loadings, loadings)).clip(min=0)


class RiskModel:
    """No value on a day depends on later data. The factors are those to which some stock is exposed on that day."""

    def __init__(self, reader: QlibDataReader, estimation: EstimationSettings, covariance: CovarianceSettings) -> None:
        self.reader, self._covariance_settings = reader, covariance
        self._store = HistoryStore(reader, estimation)
        self._forecasters: dict[int, CovarianceForecaster] = {}
        self._code_indices: dict[int, pd.Index] = {}

    def get_snapshot(self, day: int, codes: Sequence[str]) -> RiskSnapshot:
        """Return the forecast for the day after `day`. A code without data has only market and specific risk."""
        block = self._store.get_block(day)
        factors, exposures = self._build_exposures(block, day, codes)
        all_variances = block.specific_variances[day - block.start].astype(np.float64)
        variances = np.append(all_variances, np.nan)[self._locate_codes(block, codes)]
        if (is_unknown := np.isnan(variances)).any():
            known = all_variances[np.isfinite(all_variances)]
            variances[is_unknown] = (
                np.quantile(known, _UNKNOWN_STOCK_QUANTILE) if len(known) else DEFAULT_SPECIFIC_VARIANCE
            )
        with limit_blas_threads():
            covariance = self._get_forecaster(block).forecast(day, factors)
        return RiskSnapshot(
            exposures,
            covariance,
            variances,
            self._get_factor_names(factors[(factors > 0) & (factors < FIRST_INDUSTRY)]),
            self._get_factor_names(factors[factors >= FIRST_INDUSTRY]),
            compute_specific_loadings(
                self._read_specific_returns(day + 1 - CORRELATION_DAYS, day + 1, codes), variances
            ),
        )

    def get_exposures(self, day: int, codes: Sequence[str]) -> pd.DataFrame:
        """Return the exposures at the close of `day`, codes by factors."""
        factors, exposures = self._build_exposures(self._store.get_block(day), day, codes)
        return pd.DataFrame(exposures, list(codes), self._get_factor_names(factors))

    def get_factor_returns(self, start: int, stop: int) -> pd.DataFrame:
        """Return dates by factors. A day's returns go with the previous day's exposures; NaN if none was exposed."""
        returns = self._store.get_block(stop - 1).factor_returns[start:stop]
        factors = np.flatnonzero(np.isfinite(returns).any(axis=0))
        dates = pd.DatetimeIndex(self.reader.days[start:stop], name="datetime")
        return pd.DataFrame(returns[:, factors], dates, self._get_factor_names(factors))

    def get_specific_returns(self, day: int, codes: Sequence[str]) -> pd.Series:
        """Return the residuals of the day's regression; NaN unless a stock traded on `day` and the day before."""
        self._store.check_day(day)
        return pd.Series(self._read_specific_returns(day, day + 1, codes)[0], list(codes))

    def _read_specific_returns(self, start: int, stop: int, codes: Sequence[str]) -> np.ndarray:
        """Return shape (days, codes), with NaN before the calendar's first day."""
        returns, day = np.full((stop - start, len(codes)), np.nan), stop
        while day > max(start, 0):
            block = self._store.get_block(day - 1)
            first, columns = max(start, block.start), self._locate_codes(block, codes)
            if len(block.codes):
                values = block.specific_returns[first - block.start : day - block.start].take(columns, axis=1)
                np.copyto(returns[first - start : day - start], values, where=columns >= 0)
            day = first
        return returns

    def _locate_codes(self, block: HistoryBlock, codes: Sequence[str]) -> np.ndarray:
        """Return each code's column in `block`, or -1."""
        if block.start not in self._code_indices:
            self._code_indices[block.start] = pd.Index(block.codes, object)
        return self._code_indices[block.start].get_indexer(pd.Index(codes, object))

    def _build_exposures(self, block: HistoryBlock, day: int, codes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the day's factors, and the exposures to them."""
        row, columns = day - block.start, self._locate_codes(block, codes)
        has_traded = np.isfinite(block.specific_variances[row])
        styles = np.flatnonzero(block.styles[row].any(axis=1))
        industries = np.flatnonzero(np.bincount(block.industries[row, has_traded]))
        if not industries.any():
            industries = industries[:0]
        exposures = np.zeros((len(codes), 1 + len(styles) + len(industries)))
        exposures[:, 0] = 1
        known = np.flatnonzero(np.append(has_traded, False)[columns])
        exposures[known, 1 : 1 + len(styles)] = block.styles[row, styles].take(columns[known], axis=1).T
        if len(industries):
            exposures[known, 1 + len(styles) + np.searchsorted(industries, block.industries[row, columns[known]])] = 1
        return np.concatenate([[0], 1 + styles, FIRST_INDUSTRY + industries]), exposures

    def _get_factor_names(self, factors: np.ndarray) -> list[str]:
        names = [MARKET, *STYLE_NAMES, UNCLASSIFIED, *self.reader.manifest.get("industries", ())]
        return [names[index] if index < len(names) else f"industry_{index - FIRST_INDUSTRY - 1}" for index in factors]

    def _get_forecaster(self, block: HistoryBlock) -> CovarianceForecaster:
        if block.start not in self._forecasters:
            priors = np.full(block.factor_returns.shape[1], _INDUSTRY_VOLATILITY)
            priors[0], priors[1:FIRST_INDUSTRY] = _MARKET_VOLATILITY, _STYLE_VOLATILITY
            forecaster = CovarianceForecaster(block.factor_returns, priors**2, self._covariance_settings)
            self._forecasters[block.start] = forecaster
        return self._forecasters[block.start]


def load_risk_model(
    reader: QlibDataReader,
    *,
    estimation: EstimationSettings | None = None,
    covariance: CovarianceSettings | None = None,
) -> RiskModel:
    """Return the risk model of the data directory. Days that the cache lacks are estimated when first requested."""
    return _make_shared_model(
        id(reader), reader, estimation or EstimationSettings(), covariance or CovarianceSettings()
    )


@lru_cache(maxsize=1)
def _make_shared_model(
    _reader_id: int, reader: QlibDataReader, estimation: EstimationSettings, covariance: CovarianceSettings
) -> RiskModel:
    """Keyed by the reader's identity, since readers compare equal across a user's edit of a pool or series."""
    return RiskModel(reader, estimation, covariance)
