"""Subclasses of the three Qlib benchmark models that cannot run as published on a fresh install."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from qlib.contrib.model import pytorch_gats, pytorch_igmtf, pytorch_lstm, pytorch_nn
from qlib.data.dataset import DatasetH

from qlib_film.stats.metrics import compute_daily_ic


class MLP(pytorch_nn.DNNModelPytorch):
    """Qlib compares torch's version as a string, and so passes its default scheduler a removed argument."""

    def __init__(self, **options: Any) -> None:
        plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=10, min_lr=1e-5)
        super().__init__(**{"scheduler": plateau} | options)

    def get_metric(self, pred: torch.Tensor, target: torch.Tensor, index: pd.MultiIndex) -> torch.Tensor:
        """Return the logged IC. Qlib's implementation opens a debugger if no day has 50 stocks."""
        scores, returns = (pd.Series(values.detach().cpu().numpy(), index) for values in (pred, target))
        return torch.tensor(compute_daily_ic(scores, returns)["IC"].mean())


class _PretrainedLSTMMixin:
    """Trains the initial LSTM, whose weights are in Qlib's repository but not in its package."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"base_model": "LSTM"} | options)
        names = ("n_epochs", "early_stop", "batch_size", "GPU", "seed")
        shared = {name: options[name] for name in names if name in options}
        self.lstm_options = None if options.get("model_path") else {"batch_size": 800, "metric": "loss"} | shared

    def fit(self, dataset: DatasetH) -> None:
        with tempfile.TemporaryDirectory() as directory:
            if self.lstm_options:
                self.model_path = str(Path(directory, "lstm.bin"))
                pytorch_lstm.LSTM(**self.lstm_options).fit(dataset, evals_result={}, save_path=self.model_path)
            super().fit(dataset, evals_result={}, save_path=str(Path(directory, "model.bin")))  # type: ignore[misc]


class GATs(_PretrainedLSTMMixin, pytorch_gats.GATs):
    pass


class IGMTF(_PretrainedLSTMMixin, pytorch_igmtf.IGMTF):
    def get_train_hidden(self, x_train: Any) -> tuple[np.ndarray, torch.Tensor]:
        """Qlib needs one tensor per day, but NumPy stacks them if all days have the same stock count."""
        hidden, by_day = super().get_train_hidden(x_train)
        days = np.empty(len(hidden), object)
        for day, states in enumerate(hidden):
            days[day] = states if hidden.ndim == 1 else torch.from_numpy(states.astype(np.float32))
        return days, by_day
