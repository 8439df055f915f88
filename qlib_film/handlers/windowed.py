"""Handlers whose panel is a dense array of stocks, days and features, with one label a sample."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from qlib_film.handlers.base import FeaturePanel, PanelHandler

if TYPE_CHECKING:
    from qlib_film.panel.samples import Samples


@dataclass(frozen=True)
class Rows:
    """Samples by day, then stock, as indices in the panel's `sample_columns` and `codes`."""

    day: np.ndarray
    stock: np.ndarray


@dataclass(frozen=True)
class LabelledPanel(FeaturePanel):
    """`values` is (stocks, columns, features). The other arrays are (stocks, sample days)."""

    is_sample: np.ndarray
    label: np.ndarray
    learn_label: np.ndarray

    def get_flat_indices(self, rows: Rows) -> np.ndarray:
        """Return each sample's row in `values` flattened to (stocks * columns, features)."""
        return rows.stock * self.values.shape[1] + self.index.sample_columns[rows.day]


class WindowedHandler(PanelHandler):
    """Selects samples from a LabelledPanel. A subclass says what a sample's features are."""

    @abstractmethod
    def _build_features(self, rows: Rows, is_raw: bool) -> pd.DataFrame: ...

    @abstractmethod
    def _build_samples(self, rows: Rows, labels: np.ndarray) -> "Samples": ...

    def _select_rows(self, dates: slice, data_key: str) -> tuple[Rows, pd.MultiIndex, np.ndarray]:
        """Return the samples within `dates`, their index and their labels."""
        panel, days = self.panel, self._select_days(dates, data_key)
        is_selected = panel.is_sample[:, days]
        if data_key == self.DK_L:
            is_selected &= np.isfinite(panel.learn_label[:, days])
        day, stock = np.nonzero(is_selected.T)
        rows = Rows(days[day], stock)
        levels = [panel.index.get_dates(panel.index.sample_columns[days]), panel.index.codes]
        index = pd.MultiIndex(levels, [day, stock], names=["datetime", "instrument"])
        labels = (panel.learn_label if data_key == self.DK_L else panel.label)[rows.stock, rows.day]
        return rows, index.remove_unused_levels(), labels

    def _build_frame(self, dates: slice, data_key: str, has_features: bool) -> pd.DataFrame:
        rows, index, labels = self._select_rows(dates, data_key)
        groups = {"feature": self._build_features(rows, data_key == self.DK_R)} if has_features else {}
        return pd.concat(groups | {"label": pd.DataFrame({"label": labels})}, axis=1).set_axis(index)

    def get_samples(self, dates: slice, data_key: str = PanelHandler.DK_I) -> "tuple[Samples, pd.MultiIndex]":
        rows, index, labels = self._select_rows(dates, data_key)
        return self._build_samples(rows, labels), index
