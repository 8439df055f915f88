"""The style factors: their expressions, and the standardisation of one day's cross-section."""

import numpy as np

DAILY_RETURN = "($close / Ref($close, 1) - 1)"
_LOG_RETURN = "Log($close / Ref($close, 1))"
_PROFIT, _PREVIOUS_PROFIT = "$net_profit_ttm", "Ref($net_profit_ttm, 240)"

# No window exceeds a year, so that a new day needs little history.
STYLE_EXPRESSIONS = {
    "size": "Log(100 * $close * $volume / $turn)",
    "beta": f"Beta({DAILY_RETURN}, CSMean({DAILY_RETURN}), 240, 63)",
    "momentum": f"Ref(Sum({_LOG_RETURN}, 100) + Sum({_LOG_RETURN}, 220), 20)",
    "reversal": f"Sum({_LOG_RETURN}, 20)",
    "residual_volatility": f"EWStd({DAILY_RETURN}, 240, 42)",
    "liquidity": "Log(Mean($turn, 20)) + Log(Mean($turn, 60)) + Log(Mean($turn, 240))",
    "book_to_price": "1 / $pb_mrq",
    "earnings_yield": "1 / $pe_ttm",
    "growth": f"({_PROFIT} - {_PREVIOUS_PROFIT}) / (Abs({_PROFIT}) + Abs({_PREVIOUS_PROFIT}))",
    "profitability": "$roe_ttm",
}
SIZE_PROXY_EXPRESSION = "Log(Mean($close * $volume, 240))"
STYLE_NAMES = ["size", "nonlinear_size", *list(STYLE_EXPRESSIONS)[1:]]
_ORTHOGONAL_TO = {"nonlinear_size": ["size"], "residual_volatility": ["size", "beta"], "liquidity": ["size"]}
_ORTHOGONAL_ROWS = {STYLE_NAMES.index(k): [STYLE_NAMES.index(n) for n in names] for k, names in _ORTHOGONAL_TO.items()}
# In interquartile ranges from the median; 2.5 is 3.4 standard deviations of a normal distribution.
_WINSOR_LIMIT = 2.5
# Size is skewed, and the largest stocks matter most to an index.
_SIZE_WINSOR_LIMIT = 5.0


def fill_log_size(log_size: np.ndarray, proxy: np.ndarray) -> np.ndarray:
    """Return log float value; where it is missing, `proxy` on the same scale; where both are, the mean."""
    is_known = np.isfinite(log_size)
    if is_known.all():
        return log_size
    offsets = (log_size - proxy)[is_known & np.isfinite(proxy)]
    filled = np.where(is_known, log_size, proxy + (offsets.mean() if len(offsets) else 0))
    is_known = np.isfinite(filled)
    return np.where(is_known, filled, filled[is_known].mean() if is_known.any() else 0)


def _winsorize(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return each row less its median, in interquartile ranges. Missing values and constant rows become 0."""
    is_known = np.isfinite(values)
    # NaN disables NumPy's SIMD sort.
    ordered = np.sort(np.where(is_known, values, np.inf), axis=1)
    ranks = np.rint(np.outer(np.maximum(is_known.sum(axis=1) - 1, 0), [0.25, 0.5, 0.75])).astype(np.intp)
    lower, median, upper = np.take_along_axis(ordered, ranks, axis=1).T[..., None]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        scaled = ((values - median) / (upper - lower)).clip(-limits, limits)
    return np.where(is_known & (upper > lower), scaled, 0)


def _standardize(values: np.ndarray, cap_weights: np.ndarray) -> np.ndarray:
    """Return rows with a cap-weighted mean of 0 and an equal-weighted deviation of 1. Constant rows become 0."""
    deviation = values.std(axis=-1, keepdims=True)
    return (values - (values @ cap_weights)[..., None]) / np.where(deviation > 1e-6, deviation, np.inf)


def compute_style_exposures(descriptors: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Return shape (STYLE_NAMES, stocks) from `descriptors` of shape (STYLE_EXPRESSIONS, stocks).

    A style that no stock has is all zeros. `caps` are the stocks' float values.
    """
    limits = np.full((len(descriptors), 1), _WINSOR_LIMIT, descriptors.dtype)
    limits[0] = _SIZE_WINSOR_LIMIT
    values, cap_weights = _winsorize(descriptors, limits).astype(np.float64), caps / caps.sum()
    exposures = _standardize(values, cap_weights)
    size = exposures[0]
    exposures = np.concatenate([[size, size * size * size], exposures[1:]])
    for row, regressor_rows in _ORTHOGONAL_ROWS.items():
        regressors = exposures[regressor_rows]
        regressors -= regressors.mean(axis=1, keepdims=True)
        normal_matrix = regressors @ regressors.T + 1e-9 * np.eye(len(regressors))
        residuals = exposures[row] - np.linalg.solve(normal_matrix, regressors @ exposures[row]) @ regressors
        if STYLE_NAMES[row] == "nonlinear_size":
            residuals = _winsorize(residuals[None], limits[1])[0]
        exposures[row] = _standardize(residuals, cap_weights)
    return exposures
