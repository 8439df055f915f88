"""The factor models and their GRU control, which take one trading day as a batch."""

from typing import Any, Literal, cast

import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from qlib.data.dataset import DatasetH
from torch import Tensor, nn

from qlib_film.errors import InputError
from qlib_film.models.base import PanelModel, TrainOptions
from qlib_film.nn.factor_vae import FactorVAENetwork
from qlib_film.nn.factors import FactorNetwork
from qlib_film.nn.losses import compute_ic_loss
from qlib_film.nn.rsap import Auxiliary, GRUNetwork, PerturbationKind, RSAPNetwork
from qlib_film.panel.samples import Batch, to_device
from qlib_film.training.trainer import Phase


class DailyBatchOptions(TrainOptions):
    precision: Literal["fp32"] = "fp32"
    average_epochs: NonNegativeFloat = 1.0
    hidden: int = Field(64, ge=1, le=4096)


class FactorOptions(DailyBatchOptions):
    n_factors: int = Field(16, ge=1, le=1024)
    n_portfolios: PositiveInt = 64


class FactorModel(PanelModel):
    def explain(self, dataset: DatasetH, segment: Any = "test") -> dict[str, pd.DataFrame]:
        """`stocks` has each stock's mean, deviation, alpha and exposures; `days` has factor returns and the regime.

        Columns start with the seed, since each seed learns factors of its own.
        """
        samples, index = self.load_samples(dataset, segment)
        device = self.get_scoring_device()
        (samples,) = to_device(device.device, samples)
        stocks, days = {}, {}
        for seed, network in zip(self.weights, self.load_networks(device.device), strict=True):
            by_stock, by_day = [], []
            with torch.no_grad(), device.use_matmul_precision(is_training=False):
                for span in samples.days:
                    day = cast(FactorNetwork, network).forward_day(samples.gather_windows(span))
                    alpha, beta = day.exposures
                    by_stock.append(torch.column_stack([*day.exposures.compute_returns(day.prior), alpha.mean, beta]))
                    by_day.append(torch.cat([*day.prior, day.regime]))
            factors = range(self.options.n_factors)
            names = ["mean", "std", "alpha", *(f"beta{k}" for k in factors)]
            stocks[seed] = pd.DataFrame(torch.cat(by_stock).cpu().numpy(), index, names)
            names = [f"{kind}{k}" for kind in ("factor", "factor_std") for k in factors]
            names += [f"regime{k}" for k in range(len(day.regime))]
            days[seed] = pd.DataFrame(torch.stack(by_day).cpu().numpy(), index.unique("datetime"), names)
        return {"stocks": pd.concat(stocks, axis=1), "days": pd.concat(days, axis=1)}

    def _get_network_options(self, *excluded: str) -> dict[str, Any]:
        """Return the options that the network's constructor takes."""
        return {name: value for name, value in self.options if name not in (*TrainOptions.model_fields, *excluded)}


class PlainGRUOptions(DailyBatchOptions):
    lr: PositiveFloat = 3e-3
    optimiser: Literal["adamw", "muon"] = "muon"
    weight_decay: NonNegativeFloat = 0.1
    relative: bool = True
    ic_weight: NonNegativeFloat = 10.0


class PlainGRU(PanelModel):
    """The control for RSAPDFM: the same inputs, loss, optimiser and defaults, without factors or regimes."""

    options_type = PlainGRUOptions
    options: PlainGRUOptions

    def build(self) -> GRUNetwork:
        return GRUNetwork(len(self.fitted_inputs.features), hidden=self.options.hidden, relative=self.options.relative)

    def phases(self, network: nn.Module) -> list[Phase]:
        def compute_loss(batch: Batch) -> Tensor:
            scores = network(batch.windows, batch.context, batch.weights)
            return compute_ic_loss(scores, batch.labels, self.options.ic_weight, batch.weights)

        return [Phase(list(network.parameters()), compute_loss, replayable=True)]


class RSAPOptions(PlainGRUOptions, FactorOptions):
    n_regimes: int = Field(8, ge=1, le=1024)
    jump: bool = True
    loading: bool = True
    auxiliary: Auxiliary = "gradient"
    bilevel: bool = True
    perturbation: float = 0.05
    perturbation_kind: PerturbationKind = "unit"


class RSAPDFM(FactorModel):
    """docs/rsap-dfm.md lists the options, and which of them give each of the paper's ablations."""

    options_type = RSAPOptions
    options: RSAPOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"bilevel": options.get("auxiliary") != "none"} | options)
        if self.options.bilevel and self.options.auxiliary == "none":
            raise InputError("Bilevel training needs an auxiliary task. Set bilevel: false with auxiliary: none.")

    def build(self) -> RSAPNetwork:
        return RSAPNetwork(len(self.fitted_inputs.features), **self._get_network_options("bilevel"))

    def phases(self, network: nn.Module) -> list[Phase]:
        """Algorithm 1, or one update of everything on the sum of both losses."""
        rsap = cast(RSAPNetwork, network)

        def compute_auxiliary_loss(batch: Batch) -> Tensor:
            day = rsap.forward_day(batch.windows, batch.weights)
            return rsap.compute_auxiliary_loss(day, batch.labels, batch.weights)

        def compute_main_loss(batch: Batch) -> Tensor:
            day = rsap.forward_day(batch.windows, batch.weights, learn_construction=False)
            return rsap.compute_main_loss(day, batch.labels, batch.weights)

        def compute_total_loss(batch: Batch) -> Tensor:
            arguments = rsap.forward_day(batch.windows, batch.weights), batch.labels, batch.weights
            return rsap.compute_main_loss(*arguments) + rsap.compute_auxiliary_loss(*arguments)

        if not self.options.bilevel:
            return [Phase(list(rsap.parameters()), compute_total_loss, replayable=True)]
        return [
            Phase(rsap.get_construction_parameters(), compute_auxiliary_loss, replayable=True),
            Phase(rsap.get_model_parameters(), compute_main_loss, replayable=True),
        ]


class FactorVAEOptions(FactorOptions):
    lr: PositiveFloat = 2e-3
    projection: PositiveInt = 16
    kl_weight: NonNegativeFloat = 1.0


class FactorVAE(FactorModel):
    options_type = FactorVAEOptions
    options: FactorVAEOptions

    def build(self) -> FactorVAENetwork:
        return FactorVAENetwork(len(self.fitted_inputs.features), **self._get_network_options("kl_weight"))

    def phases(self, network: nn.Module) -> list[Phase]:
        vae = cast(FactorVAENetwork, network)

        def compute_loss(batch: Batch) -> Tensor:
            return vae.compute_loss(batch.windows, batch.labels, self.options.kl_weight, batch.weights)

        return [Phase(list(vae.parameters()), compute_loss, replayable=True)]
