"""Statistics over the stocks of one day, which lie along the first axis.

`weights` is None, or a padded batch's vector: 1 / stock count for each stock, and 0 for each padding row.
"""

from torch import Tensor


def average_stocks(values: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return values.mean(0)
    return (values * weights.view(-1, *[1] * (values.ndim - 1))).sum(0)


def standardise_stocks(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return z-scores across stocks. A single stock maps to zero."""
    centred = values - average_stocks(values, weights)
    return centred * (average_stocks(centred.square(), weights) + 1e-4).rsqrt()
