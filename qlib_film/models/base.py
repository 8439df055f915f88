"""The Qlib adapter of the trainer, which every neural model subclasses."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from qlib.data.dataset import DatasetH
from qlib.data.dataset.handler import DataHandlerLP
from qlib.model.base import Model
from torch import nn

from qlib_film.console import log_info, make_progress_bar
from qlib_film.errors import InputError
from qlib_film.handlers.dataset import PanelDataset
from qlib_film.models.inputs import load_samples
from qlib_film.options import Options
from qlib_film.panel.samples import Samples, to_device
from qlib_film.qlib_adapter import get_active_recorder
from qlib_film.tracking.cache import get_checkpoint_path
from qlib_film.tracking.score_cache import cache_test_scores
from qlib_film.tracking.validation import check_active_task
from qlib_film.training.batches import compute_batch_spans
from qlib_film.training.device import Device
from qlib_film.training.scoring import compute_rank_ic_statistics, score_all
from qlib_film.training.trainer import Epoch, Phase, Settings, train

MODEL_FORMAT = 2
# At the full rate, one more epoch lowered the validation Rank IC of a converged GRU on CSI300.
FINE_TUNING_LR_SCALE = 1 / 3


def _require_distinct(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise ValueError("each seed may appear once")
    return seeds


Seeds = Annotated[
    list[NonNegativeInt],
    BeforeValidator(lambda seeds: [seeds] if isinstance(seeds, int) else seeds),
    AfterValidator(_require_distinct),
]


class TrainOptions(Options):
    n_epochs: PositiveInt = 10
    early_stop: PositiveInt = 10
    lr: PositiveFloat = 3e-4
    seeds: Seeds = Field(default=[42, 123, 777], min_length=1, max_length=64)
    device: str = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    optimiser: Literal["adamw", "muon"] = "adamw"
    schedule: Literal["cosine", "one_cycle", "constant"] = "cosine"
    weight_decay: NonNegativeFloat = 1e-3
    max_grad_norm: PositiveFloat = 1.0
    average_epochs: NonNegativeFloat = 0.0


class Inputs(NamedTuple):
    """The input layout that a network was built for."""

    features: list[str]
    window: int
    context: list[str]


class PanelModel(Model):
    """An ensemble over seeds. Pickled, it holds plain options and NumPy weights, so it loads on any machine."""

    options_type: ClassVar[type[TrainOptions]]

    def __init__(self, **options: Any) -> None:
        self.options: Any = self.options_type.parse(type(self).__name__, options)
        Device.pick(self.options.device)
        self.inputs: Inputs | None = None
        self.weights: dict[int, dict[str, np.ndarray]] = {}
        self.history = pd.DataFrame(columns=Epoch._fields)
        self.valid_rank_ic = float("nan")

    @property
    def fitted_inputs(self) -> Inputs:
        if not self.inputs:
            raise InputError("The network's size depends on the data. Call fit first.")
        return self.inputs

    @property
    def settings(self) -> Settings:
        return Settings(**{name: value for name, value in self.options if name in Settings.__dataclass_fields__})

    @abstractmethod
    def build(self) -> nn.Module:
        """Return an untrained network for `self.inputs`."""

    @abstractmethod
    def phases(self, network: nn.Module) -> list[Phase]:
        """Return the updates that make up one training step of `network`."""

    def load_samples(
        self, dataset: DatasetH, segment: Any, data_key: str = DataHandlerLP.DK_I
    ) -> tuple[Samples, pd.MultiIndex]:
        return load_samples(dataset, segment, data_key, context=[])

    def _validate_samples(self, samples: Samples) -> None:
        """Raise InputError if this model cannot use the training samples."""

    def _load_labelled_samples(self, dataset: DatasetH, segment: str, data_key: str) -> Samples:
        samples, _ = self.load_samples(dataset, segment, data_key)
        if not samples.labels.isfinite().any():
            raise InputError(f"Segment {segment} has no samples with labels. Change its dates.")
        return samples

    def _resolve_epoch_counts(self, epochs: int | Mapping[int, int]) -> dict[int, int]:
        counts = {seed: epochs.get(seed, 0) if isinstance(epochs, Mapping) else epochs for seed in self.options.seeds}
        if min(counts.values()) < 1:
            raise InputError(f"epochs={epochs!r} must give a count of at least 1 for each seed in {list(counts)}.")
        return counts

    def _check_warm_start(self, source: "PanelModel", weights: Mapping[int, dict[str, np.ndarray]]) -> None:
        shapes = {name: tuple(value.shape) for name, value in self._build_untrained_network().state_dict().items()}
        for seed in self.options.seeds:
            if seed not in weights:
                raise InputError(f"warm_start has no weights for seed {seed}; its fitted seeds are {list(weights)}.")
            if source.inputs != self.inputs or shapes != {name: value.shape for name, value in weights[seed].items()}:
                raise InputError("warm_start has other inputs or another architecture. Use the same model and handler.")

    def fit(
        self,
        dataset: DatasetH,
        reweighter: None = None,
        *,
        epochs: int | Mapping[int, int] | None = None,
        warm_start: "PanelModel | None" = None,
    ) -> "PanelModel":
        """Train on the train segment, and keep each seed's best epoch on the valid segment.

        With `epochs`, one count or a count per seed, train for exactly that long and read no valid segment.
        With `warm_start`, a fitted model, each seed starts from that model's weights for the same seed. With both,
        the schedule spans `epochs` and peaks at FINE_TUNING_LR_SCALE times `lr`.
        """
        if reweighter is not None:
            raise InputError(f"{type(self).__name__} does not weight samples. Remove the reweighter.")
        if not isinstance(dataset, PanelDataset):
            check_active_task()
        epoch_counts = None if epochs is None else self._resolve_epoch_counts(epochs)
        samples = self._load_labelled_samples(dataset, "train", DataHandlerLP.DK_L)
        valid = None if epoch_counts else self._load_labelled_samples(dataset, "valid", DataHandlerLP.DK_I)
        self._validate_samples(samples)
        initial_weights = warm_start.weights if warm_start else {}
        self.inputs = Inputs(samples.feature_names, samples.window, samples.context_names)
        if warm_start:
            self._check_warm_start(warm_start, initial_weights)
        self.weights = {}
        name, settings = type(self).__name__, self.settings
        if warm_start and epoch_counts:
            settings = replace(settings, n_epochs=min(epoch_counts.values()), lr=settings.lr * FINE_TUNING_LR_SCALE)
        device = Device.pick(self.options.device, self.options.precision)
        log_info(f"Training {name} ({self.n_parameters:,} parameters) on {device}, seeds {settings.seeds}")
        steps_per_epoch = len(compute_batch_spans(samples.day_starts, settings.batch_size))
        total_epochs = sum(epoch_counts.values()) if epoch_counts else settings.n_epochs * len(settings.seeds)
        # The labels and the context distinguish two datasets that one run fits with the same dates and options.
        data_key = dataset.segments, self.inputs, samples.labels.numpy(), samples.context.numpy()
        with make_progress_bar() as bar:
            task = bar.add_task("Training", total=steps_per_epoch * total_epochs)

            def report_resume(history: list[Epoch]) -> None:
                log_info(f"Resuming from the checkpoint after epoch {max(epoch.epoch for epoch in history)}")
                bar.advance(task, steps_per_epoch * len(history))
                for epoch in history:
                    _record_epoch(epoch)

            trainers = train(
                self,
                settings,
                samples,
                valid,
                device,
                on_epoch=_report_epoch,
                on_step=lambda: bar.advance(task),
                on_resume=report_resume,
                checkpoint_path=get_checkpoint_path(name, dict(self.options), data_key, epoch_counts, initial_weights),
                initial_weights={seed: _convert_to_tensors(weights) for seed, weights in initial_weights.items()},
                epoch_counts=epoch_counts,
            )
            bar.update(task, total=bar.tasks[0].completed)
        self.weights = {
            trainer.seed: {key: value.numpy() for key, value in trainer.best_weights.items()} for trainer in trainers
        }
        history = pd.DataFrame([epoch for trainer in trainers for epoch in trainer.history])
        self.history, self.valid_rank_ic = history.sort_values("epoch", kind="stable", ignore_index=True), np.nan
        if valid is not None:
            scores = np.mean([trainer.best_scores.numpy() for trainer in trainers], axis=0)
            self.valid_rank_ic, _ = compute_rank_ic_statistics(scores, valid)
            log_info(f"Validation Rank IC of the ensemble: {self.valid_rank_ic:.4f}")
            if recorder := get_active_recorder():
                recorder.log_metrics(**{"Valid Rank IC": self.valid_rank_ic})
        return self

    @property
    def best_epochs(self) -> dict[int, int]:
        """By seed, the number of epochs that produced the kept weights. Empty before `fit`."""
        best = {}
        for seed, epochs in self.history.groupby("seed", sort=False):
            rank_ic = epochs.set_index("epoch")["valid_rank_ic"]
            best[int(seed)] = int(rank_ic.idxmax() if rank_ic.notna().any() else rank_ic.index.max())
        return best

    def _build_untrained_network(self) -> nn.Module:
        with torch.random.fork_rng([]):
            return self.build()

    @property
    def n_parameters(self) -> int:
        """The parameter count of one seed's network."""
        return sum(parameter.numel() for parameter in self._build_untrained_network().parameters())

    def load_networks(self, device: torch.device | str = "cpu") -> list[nn.Module]:
        """Return each seed's best network."""
        if not self.weights:
            raise InputError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        networks = [self._build_untrained_network() for _ in self.weights]
        for network, weights in zip(networks, self.weights.values(), strict=True):
            network.load_state_dict(_convert_to_tensors(weights))
        return [network.to(device).eval() for network in networks]

    def get_scoring_device(self) -> Device:
        """A model trained on a GPU scores on the CPU where that GPU is absent."""
        try:
            return Device.pick(self.options.device, self.options.precision)
        except InputError:
            return Device.pick("auto", self.options.precision)

    def score(self, samples: Samples) -> np.ndarray:
        """Return scores of shape (samples, seeds)."""
        device = self.get_scoring_device()
        networks = self.load_networks(device.device)
        if (given := Inputs(samples.feature_names, samples.window, samples.context_names)) != self.inputs:
            raise InputError(
                f"The model was fitted on {self.inputs}, but the dataset gives {given}. Use the same handler."
            )
        return score_all(networks, to_device(device.device, samples)[0], device)

    @cache_test_scores
    def predict_seeds(self, dataset: DatasetH, segment: Any = "test") -> pd.DataFrame:
        """Return one column of scores per seed."""
        samples, index = self.load_samples(dataset, segment)
        return pd.DataFrame(self.score(samples), index, columns=list(self.weights))

    def predict(self, dataset: DatasetH, segment: Any = "test") -> pd.Series:
        return self.predict_seeds(dataset, segment).mean(axis=1).rename("score")

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": MODEL_FORMAT,
            "options": dict(self.options),
            "inputs": self.inputs and tuple(self.inputs),
            "weights": self.weights,
            "history": self.history.to_dict("list"),
            "valid_rank_ic": self.valid_rank_ic,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > MODEL_FORMAT:
            raise InputError("This model was saved by a newer qlib_film. Upgrade the package.")
        implied = {"optimiser": "adamw"} if state["format"] == 1 else {}
        self.options = self.options_type(**implied | state["options"])
        self.inputs = state["inputs"] and Inputs(*state["inputs"])
        self.weights, self.valid_rank_ic = state["weights"], state["valid_rank_ic"]
        self.history = pd.DataFrame(state["history"])


def _convert_to_tensors(weights: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(value) for name, value in weights.items()}


def _report_epoch(epoch: Epoch) -> None:
    rank_ic = "" if np.isnan(epoch.valid_rank_ic) else f"validation Rank IC {epoch.valid_rank_ic:.4f}, "
    log_info(
        f"epoch {epoch.epoch}, seed {epoch.seed}: loss {epoch.loss:.4f}, {rank_ic}"
        f"{epoch.samples_per_second:,.0f} samples/s in total"
    )
    _record_epoch(epoch)


def _record_epoch(epoch: Epoch) -> None:
    if recorder := get_active_recorder():
        values = {name: getattr(epoch, name) for name in ("loss", "valid_rank_ic", "valid_rank_icir")}
        metrics = {f"seed{epoch.seed}.{name}": value for name, value in values.items() if np.isfinite(value)}
        recorder.log_metrics(step=epoch.epoch, **metrics)
