"""The risk model's rows. `model` covers every stock over the last DAY_COUNT days, since skfolio holds all in memory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qlib_film.market.reader import QlibDataReader
from qlib_film.risk import CovarianceSettings, EstimationSettings, load_index_weights, load_risk_model
from qlib_film.risk.blas import limit_blas_threads
from qlib_film.risk.cache import CACHE_VARIABLE
from qlib_film.risk.covariance import CovarianceForecaster
from qlib_film.risk.history import extend_block, make_initial_block
from qlib_film.risk.store import read_daily_inputs
from qlib_film.risk.styles import STYLE_EXPRESSIONS
from speed.inputs import Inputs, Stopwatch

DAY_COUNT = 500
# Both sides return the market factor's returns on this many last days.
COMPARED_DAYS = 100


def _list_stocks(reader: QlibDataReader) -> list[str]:
    return sorted(reader.read_pool("all"))


@contextmanager
def _use_empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ[CACHE_VARIABLE] = directory
        yield


def model_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    """Includes reading the data and evaluating the styles, which the peer is given."""
    reader = QlibDataReader(inputs.qlib_directory)
    codes, stop = _list_stocks(reader), len(reader.days)
    read_daily_inputs(reader, codes[:1], stop - 1, stop)
    with watch, limit_blas_threads():
        daily_inputs = read_daily_inputs(reader, codes, stop - DAY_COUNT, stop)
        returns = extend_block(make_initial_block(), 0, codes, daily_inputs, EstimationSettings()).factor_returns
        forecaster = CovarianceForecaster(returns, np.full(returns.shape[1], 1e-5), CovarianceSettings())
        forecaster.forecast(DAY_COUNT - 1, np.flatnonzero(np.isfinite(returns[-1])))
    return returns[-COMPARED_DAYS:, 0]


def model_peer(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    from skfolio.containers import AssetPanel, FieldCategorical
    from skfolio.descriptor import Passthrough
    from skfolio.factor_exposure import DerivedFactor, FixedWeightedFactor, GlobalFactor, OneHotCategoricalFactors
    from skfolio.prior import CharacteristicsFactorModel

    reader = QlibDataReader(inputs.qlib_directory)
    codes, stop = _list_stocks(reader), len(reader.days)
    data = read_daily_inputs(reader, codes, stop - DAY_COUNT, stop)
    is_active = data.is_traded & np.isfinite(data.descriptors[:, 0]) & (data.industries >= 0)
    columns = np.flatnonzero(is_active.any(axis=0))
    fields = dict(zip(STYLE_EXPRESSIONS, data.descriptors.swapaxes(0, 1), strict=True))
    # skfolio leaves a stock out of the regression if one descriptor is missing.
    fields = {name: np.where(np.isfinite(values), values, np.nanmedian(values)) for name, values in fields.items()}
    fields |= {"market_cap": np.exp(fields["size"]), "returns": data.returns.clip(-0.21, 0.21)}
    fields = {name: np.where(is_active, values, np.nan)[:, columns].astype(float) for name, values in fields.items()}
    levels = np.unique(data.industries[is_active])
    industries = np.where(is_active, np.searchsorted(levels, data.industries), -1)[:, columns]
    panel = AssetPanel(
        fields=fields | {"industry": FieldCategorical(industries, levels=np.array([f"{n:g}" for n in levels]))},
        observations=reader.days[stop - DAY_COUNT :],
        asset_names=np.array(codes)[columns],
        active_mask=is_active[:, columns],
    )
    model = CharacteristicsFactorModel(
        factors=[
            ("market", GlobalFactor()),
            ("industry", OneHotCategoricalFactors(category="industry", family="industry")),
            *((name, FixedWeightedFactor(descriptors=[(name, Passthrough(name))])) for name in STYLE_EXPRESSIONS),
            ("nonlinear_size", DerivedFactor(source="size", func=lambda size: size**3)),
        ],
        neutralize_against={"nonlinear_size": ["size"], "residual_volatility": ["size", "beta"], "liquidity": ["size"]},
        constrained_families=[("industry", None)],
        n_jobs=-1,
    )
    with watch:
        model.fit(characteristics=panel)
    return model.factor_model_.factor_returns_df["market"].to_numpy()[-COMPARED_DAYS:]


def history_ours(inputs: Inputs, watch: Stopwatch) -> None:
    """Estimate every day of the data, and write the cache."""
    with _use_empty_cache(), watch:
        reader = QlibDataReader(inputs.qlib_directory)
        load_risk_model(reader).get_snapshot(len(reader.days) - 1, _list_stocks(reader))


def index_weights_ours(inputs: Inputs, watch: Stopwatch) -> None:
    with watch:
        reader = QlibDataReader(inputs.qlib_directory)
        load_index_weights(reader, "csi500").get_weights(len(reader.days) - 1)
