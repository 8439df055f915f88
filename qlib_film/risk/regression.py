"""One day's weighted regression on the market, style and industry exposures."""

import numpy as np


class FactorRegression:
    """Coefficients are ordered market, styles, industries. The industries' cap-weighted mean is constrained to 0.

    `styles` has shape (styles, stocks), and `industries` holds each stock's industry index. `ridge` is the weight of
    a zero prior on each industry and style, in stocks of average weight: it pulls a thin industry towards the market,
    and keeps the problem solvable with fewer stocks than factors.
    """

    def __init__(
        self, styles: np.ndarray, industries: np.ndarray, weights: np.ndarray, caps: np.ndarray, ridge: float
    ) -> None:
        self.styles, self.industries, self.weights = styles, industries, weights / weights.mean()
        self.first_industry = first = 1 + len(styles)
        self._weighted = np.concatenate([[self.weights], styles * self.weights])
        industry_sums = np.array([np.bincount(industries, row) for row in self._weighted])
        self._industry_caps = np.bincount(industries, caps) / caps.sum()
        normal_matrix = np.diag(np.concatenate([np.zeros(first), industry_sums[0]]))
        normal_matrix[:first, 0] = self._weighted.sum(axis=1)
        normal_matrix[:first, 1:first] = self._weighted @ styles.T
        normal_matrix[:first, first:], normal_matrix[first:, :first] = industry_sums, industry_sums.T
        self.is_active = normal_matrix.diagonal() > 0
        penalties = np.full(len(normal_matrix), ridge)
        penalties[0] = 0
        self._inverse = np.linalg.inv(normal_matrix + np.diag(penalties))
        self.parameter_count = len(penalties) - penalties @ self._inverse.diagonal()
        """The effective number of parameters, which is the trace of the hat matrix."""

    def fit(self, values: np.ndarray) -> np.ndarray:
        """Return the coefficients. An inactive factor, to which no stock is exposed, has 0."""
        moments = np.concatenate([self._weighted @ values, np.bincount(self.industries, self.weights * values)])
        coefficients = self._inverse @ moments
        industry_coefficients = coefficients[self.first_industry :]
        shift = self._industry_caps @ industry_coefficients
        coefficients[0] += shift
        industry_coefficients -= shift
        return coefficients * self.is_active


def compute_fitted_values(coefficients: np.ndarray, styles: np.ndarray, industries: np.ndarray) -> np.ndarray:
    """Return exposures times coefficients, by stock. An industry beyond the coefficients counts as 0."""
    first = 1 + len(styles)
    by_industry = np.append(coefficients[first:], 0).take(industries, mode="clip")
    return coefficients[0] + coefficients[1:first] @ styles + by_industry
