"""The FiLM paper's rankers: any encoder with any fusion."""

from collections.abc import Callable
from typing import Any, Literal

import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt
from qlib.data.dataset import DatasetH
from qlib.data.dataset.handler import DataHandlerLP
from torch import Tensor, nn

from qlib_film.console import log_info
from qlib_film.data.tables import REPORT_FIELDS
from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.models.base import PanelModel, TrainOptions
from qlib_film.models.inputs import load_samples
from qlib_film.nn.encoders import ENCODERS
from qlib_film.nn.fusions import FUSIONS, FiLM
from qlib_film.nn.losses import compute_ranking_loss
from qlib_film.nn.ranker import Ranker
from qlib_film.panel.samples import Batch, Samples
from qlib_film.qlib_adapter import resolve_config
from qlib_film.training.batches import MIN_RANKED_STOCKS
from qlib_film.training.trainer import Phase

# Section 4.2.2; the TCN's values are the options' own defaults.
ENCODER_DEFAULTS: dict[str, dict[str, Any]] = {
    "lstm": {"lr": 1e-3},
    "itransformer": {"schedule": "one_cycle", "early_stop": 15},
}
FILM_OPTIONS = ("film_at", "generator_width", "gamma_bound", "film_rank")


class FusionOptions(TrainOptions):
    encoder: str | dict[str, Any] = "tcn"
    fusion: str | dict[str, Any] = "film"
    context: list[str] | None = None
    hidden: int = Field(64, ge=4, le=4096, multiple_of=4)
    dropout: float = Field(0.3, ge=0, lt=1)
    batch_size: int | None = Field(128, ge=MIN_RANKED_STOCKS)
    list_weight: float = Field(0.1, ge=0, le=1)
    film_at: Literal["paper", "output", "blocks", "embedding"] = "paper"
    generator_width: PositiveInt = 64
    gamma_bound: PositiveFloat = 2.0
    film_rank: PositiveInt = 4


def _resolve_part(
    kind: str, choice: str | dict[str, Any], built_in: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the class and keyword arguments for a built-in name, a dotted path or a Qlib config."""
    if isinstance(choice, dict) or "." in choice:
        return resolve_config(choice)
    if choice not in built_in:
        raise make_unknown_name_error(kind, choice, built_in)
    return built_in[choice], {}


class FusionRanker(PanelModel):
    """Sections 4.1 and 4.2 of the FiLM paper; docs/models.md lists the options."""

    options_type = FusionOptions
    options: FusionOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**ENCODER_DEFAULTS.get(str(options.get("encoder")), {}) | options)
        _resolve_part("encoder", self.options.encoder, ENCODERS)
        _resolve_part("fusion", self.options.fusion, FUSIONS)
        if self.options.fusion != "film" and (unused := [name for name in FILM_OPTIONS if name in options]):
            raise InputError(f"Option {unused[0]} applies to fusion: film only, not to {self.options.fusion}.")

    def load_samples(
        self, dataset: DatasetH, segment: Any, data_key: str = DataHandlerLP.DK_I
    ) -> tuple[Samples, pd.MultiIndex]:
        return load_samples(dataset, segment, data_key, self.options.context)

    def _validate_samples(self, samples: Samples) -> None:
        if self.options.fusion == "none":
            return
        if not samples.context.any():
            raise InputError(
                f"Fusion {self.options.fusion} conditions on fundamentals, and the training samples have none. Convert "
                "BaoStock's profit table too, name columns with the `context` option, or use fusion: none."
            )
        shares = [int(column.count_nonzero()) / len(samples) for column in samples.context.T]
        reported = [share for name, share in zip(samples.context_names, shares, strict=True) if name in REPORT_FIELDS]
        if reported and not any(reported):
            raise InputError(
                "The training samples have no quarterly report. Fetch the profit table for those years, or choose "
                "other `fundamentals` for the handler."
            )
        coverage = ", ".join(f"{name} {share:.0%}" for name, share in zip(samples.context_names, shares, strict=True))
        log_info(f"Coverage of the training samples: {coverage}")

    def build(self) -> Ranker:
        options, (features, window, context) = self.options, self.fitted_inputs
        make, extra = _resolve_part("encoder", options.encoder, ENCODERS)
        encoder = make(n_features=len(features), window=window, hidden=options.hidden, dropout=options.dropout, **extra)
        make, extra = _resolve_part("fusion", options.fusion, FUSIONS)
        extra = self._get_film_arguments(encoder) | extra if make is FiLM else extra
        fusion = make(width=encoder.width, n_context=len(context), **extra)
        return Ranker(encoder, fusion, getattr(encoder, "head_widths", [options.hidden]), options.dropout)

    def _get_film_arguments(self, encoder: nn.Module) -> dict[str, Any]:
        options, sites = self.options, {"output": None} | getattr(encoder, "film_sites", {})
        site = getattr(encoder, "default_film_site", "output") if options.film_at == "paper" else options.film_at
        if site not in sites:
            raise make_unknown_name_error(f"film_at for encoder {options.encoder}:", site, sites)
        return {
            "site": site,
            "shape": sites[site],
            "generator_width": options.generator_width,
            "gamma_bound": options.gamma_bound,
            "rank": options.film_rank if site == "embedding" else None,
        }

    def phases(self, network: nn.Module) -> list[Phase]:
        def compute_loss(batch: Batch) -> Tensor:
            scores = network(batch.windows, batch.context)
            return compute_ranking_loss(scores, batch.labels, self.options.list_weight, batch.weights)

        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        return [Phase(parameters, compute_loss, replayable=isinstance(network, Ranker) and network.is_built_in)]
