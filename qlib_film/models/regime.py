"""The two papers in one model: FiLM conditioned on the firm and on the market regime."""

from typing import Any, Literal

import pandas as pd
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from qlib.data.dataset import DatasetH
from qlib.data.dataset.handler import DataHandlerLP
from torch import Tensor, nn

from qlib_film.errors import InputError
from qlib_film.models.base import PanelModel
from qlib_film.models.factor import DailyBatchOptions
from qlib_film.models.inputs import load_samples
from qlib_film.nn.cross_section import standardise_stocks
from qlib_film.nn.losses import compute_ic_loss
from qlib_film.nn.regime_film import RegimeFiLMNetwork
from qlib_film.panel.samples import Batch, Samples
from qlib_film.training.trainer import Phase


class RegimeFiLMOptions(DailyBatchOptions):
    n_epochs: PositiveInt = 4
    lr: PositiveFloat = 3e-3
    optimiser: Literal["adamw", "muon"] = "muon"
    weight_decay: NonNegativeFloat = 0.1
    encoder_hidden: int = Field(32, ge=1, le=4096)
    n_regimes: int = Field(8, ge=0, le=1024)
    n_groups: int = Field(16, ge=0, le=1024)
    dropout: float = Field(0.1, ge=0, lt=1)
    ic_weight: NonNegativeFloat = 10.0


class RegimeFiLM(PanelModel):
    """docs/flagships.md lists the options. `n_regimes: 0` removes the regime, and `n_groups: 0` the attention."""

    options_type = RegimeFiLMOptions
    options: RegimeFiLMOptions

    def load_samples(
        self, dataset: DatasetH, segment: Any, data_key: str = DataHandlerLP.DK_I
    ) -> tuple[Samples, pd.MultiIndex]:
        return load_samples(dataset, segment, data_key, context=None)

    def _validate_samples(self, samples: Samples) -> None:
        if not samples.context.any():
            raise InputError("RegimeFiLM needs a context. Use FilmHandler with `fundamentals` that the data has.")

    def build(self) -> RegimeFiLMNetwork:
        features, _, context = self.fitted_inputs
        names = ("hidden", "encoder_hidden", "n_regimes", "n_groups", "dropout")
        return RegimeFiLMNetwork(len(features), len(context), **{name: getattr(self.options, name) for name in names})

    def phases(self, network: nn.Module) -> list[Phase]:
        def compute_loss(batch: Batch) -> Tensor:
            scores = network(batch.windows, batch.context, batch.weights)
            labels = standardise_stocks(batch.labels, batch.weights)
            return compute_ic_loss(scores, labels, self.options.ic_weight, batch.weights)

        return [Phase(list(network.parameters()), compute_loss, replayable=True)]
