"""Index weights and the fundamental risk model, both point in time."""

from qlib_film.risk.bias import compute_bias_statistics
from qlib_film.risk.covariance import CovarianceSettings
from qlib_film.risk.history import EstimationSettings
from qlib_film.risk.index_weights import IndexWeights, load_index_weights
from qlib_film.risk.model import RiskModel, RiskSnapshot, load_risk_model
from qlib_film.risk.styles import STYLE_NAMES

__all__ = [
    "STYLE_NAMES",
    "CovarianceSettings",
    "EstimationSettings",
    "IndexWeights",
    "RiskModel",
    "RiskSnapshot",
    "compute_bias_statistics",
    "load_index_weights",
    "load_risk_model",
]
