"""The training and scoring rows. Both sides start from the same weights, and return those weights' scores."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from qlib_film.handlers import Alpha360Handler, FilmHandler, PanelDataset
from qlib_film.models import RSAPDFM, FactorVAE, FusionRanker
from qlib_film.models.base import Inputs as ModelInputs
from qlib_film.models.base import PanelModel
from qlib_film.panel.samples import Batch, Samples, to_device
from qlib_film.training.batches import compute_batch_spans, shuffle_within_days
from qlib_film.training.device import Device
from qlib_film.training.optimisers import Optimiser
from qlib_film.training.scoring import score_all
from qlib_film.training.trainer import Phase, train
from speed.inputs import ALPHA360_SEGMENTS, FILM_SEGMENTS, Inputs, Stopwatch, get_handler_dates, init_qlib
from speed.plain import compute_list_mle, make_plain_copy

_FACTOR_MODELS = {"rsap_dfm": RSAPDFM, "factorvae": FactorVAE}
_PLAIN_SCORING_BATCH = {"cpu": 1024, "cuda": 8192}


def _select_last_days(samples: Samples, day_count: int | None) -> Samples:
    first = samples.day_starts[:-1][-day_count:][0] if day_count else 0
    return samples.select_rows(np.arange(len(samples)) >= first)


def _select_warm_up_samples(samples: Samples) -> Samples:
    """A process's first step imports much of torch and compiles or loads kernels, so both sides take one untimed."""
    return samples.select_rows(np.arange(len(samples)) >= len(samples) - 128)


def _prepare_job(inputs: Inputs, name: str, device: str, dataset: Any = None) -> tuple[PanelModel, Samples, Samples]:
    """Return a model that is ready to build, and its training and validation samples."""
    init_qlib(inputs.qlib_directory)
    day_count = inputs.days
    if name in _FACTOR_MODELS:
        model: PanelModel = _FACTOR_MODELS[name](n_epochs=1, device=device)
        # A day is one step here, and about twenty for the rankers.
        day_count = day_count and day_count * (1 if dataset else 20)
        dataset = dataset or PanelDataset(Alpha360Handler(**get_handler_dates(ALPHA360_SEGMENTS)), ALPHA360_SEGMENTS)
    else:
        fusion, encoder = name.split("_")
        model = FusionRanker(encoder=encoder, fusion=fusion, n_epochs=1, device=device)
        dataset = dataset or PanelDataset(FilmHandler(**get_handler_dates(FILM_SEGMENTS)), FILM_SEGMENTS)
    training, valid = model.load_samples(dataset, "train", "learn")[0], model.load_samples(dataset, "valid")[0]
    model.inputs = ModelInputs(training.feature_names, training.window, training.context_names)
    return model, _select_last_days(training, day_count), _select_last_days(valid, day_count and max(day_count // 4, 1))


def _build_network(model: PanelModel, seed: int, device: str) -> nn.Module:
    torch.manual_seed(seed)
    return model.build().to(device)


def _store_windows(samples: Samples, device: str) -> Batch:
    batch = samples.gather_batch(slice(None))
    return Batch(batch.windows.contiguous().to(device), batch.context.to(device), batch.labels.to(device))


def _autocast_on_gpu(device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def _score_plain(network: nn.Module, stored: Batch, days: list[slice], device: str) -> np.ndarray:
    scores: list[Tensor] = []
    network.eval()
    with torch.no_grad(), _autocast_on_gpu(device):
        for day in days:
            size = int(day.stop - day.start) if getattr(network, "whole_day", False) else _PLAIN_SCORING_BATCH[device]
            scores += map(network, stored.windows[day].split(size), stored.context[day].split(size))
    return torch.cat(scores).float().cpu().numpy()


def _make_plain_phases(model: PanelModel, network: nn.Module) -> list[Phase]:
    if not isinstance(model, FusionRanker):
        return model.phases(network)

    def compute_loss(batch: Batch) -> Tensor:
        scores, weight = network(batch.windows, batch.context), model.options.list_weight
        return weight * compute_list_mle(scores, batch.labels) + (1 - weight) * mse_loss(scores, batch.labels)

    return [Phase(list(network.parameters()), compute_loss)]


def _train_plain_epoch(model: PanelModel, network: nn.Module, samples: Samples, stored: Batch, device: str) -> None:
    """The peer uses our Muon, since torch's would slow it down on a CPU without bf16."""
    settings, generator, phases = model.settings, np.random.default_rng(0), _make_plain_phases(model, network)
    optimisers: list[Any] = [
        Optimiser("muon", phase.parameters, settings.weight_decay, settings.max_grad_norm)
        if settings.optimiser == "muon"
        else torch.optim.AdamW(phase.parameters, settings.lr, weight_decay=settings.weight_decay)
        for phase in phases
    ]
    spans = compute_batch_spans(samples.day_starts, settings.batch_size)
    order = torch.from_numpy(shuffle_within_days(samples.day_starts, generator)).to(device)
    for step in zip(*(generator.permutation(spans) for _ in phases), strict=True):
        for phase, optimiser, (start, stop) in zip(phases, optimisers, step, strict=True):
            with _autocast_on_gpu(device):
                loss = phase.loss(Batch(*(tensor[order[start:stop]] for tensor in stored[:3])))
            network.zero_grad()
            loss.backward()
            if isinstance(optimiser, Optimiser):
                optimiser.apply_gradients([parameter.grad for parameter in phase.parameters], settings.lr)
            else:
                nn.utils.clip_grad_norm_(phase.parameters, settings.max_grad_norm)
                optimiser.step()


def epoch_ours(inputs: Inputs, watch: Stopwatch, name: str, device: str) -> np.ndarray:
    model, training, valid = _prepare_job(inputs, name, device)
    selected, warm_up = Device.pick(device, model.options.precision), _select_warm_up_samples(training)
    train(model, replace(model.settings, seeds=[0]), warm_up, warm_up, selected)
    training, valid = to_device(selected.device, training, valid)
    with watch:
        train(model, model.settings, training, valid, selected)
    return score_all([_build_network(model, 0, device)], valid, selected)[valid.days[-1], 0]


def epoch_peer(inputs: Inputs, watch: Stopwatch, name: str, device: str) -> np.ndarray:
    model, training, valid = _prepare_job(inputs, name, device)
    stored, stored_valid = _store_windows(training, device), _store_windows(valid, device)
    network = make_plain_copy(_build_network(model, 0, device))
    initial_scores = _score_plain(network, stored_valid, valid.days[-1:], device)
    _train_plain_epoch(model, network.train(), _select_warm_up_samples(training), stored, device)
    for seed in model.settings.seeds:
        network = make_plain_copy(_build_network(model, seed, device))
        with watch:
            _train_plain_epoch(model, network, training, stored, device)
            scores = _score_plain(network, stored_valid, valid.days, device)
            for day in valid.days:
                spearmanr(scores[day], valid.labels[day], nan_policy="omit")
    return initial_scores


def fit_ours(inputs: Inputs, watch: Stopwatch, name: str, device: str) -> None:
    """A ranker's whole fit with its default epochs and seeds, in a process that has not used the device yet."""
    init_qlib(inputs.qlib_directory)
    fusion, encoder = name.split("_")
    dataset = PanelDataset(FilmHandler(**get_handler_dates(FILM_SEGMENTS)), FILM_SEGMENTS)
    with watch:
        FusionRanker(encoder=encoder, fusion=fusion, device=device).fit(dataset)


def whole_market_ours(inputs: Inputs, watch: Stopwatch) -> None:
    """RSAP-DFM on every stock. With --days it trains on the last days, which have the most stocks."""
    init_qlib(inputs.qlib_directory)
    with watch:
        dataset = PanelDataset(
            Alpha360Handler(instruments="csi_all", **get_handler_dates(FILM_SEGMENTS)), FILM_SEGMENTS
        )
        model, training, valid = _prepare_job(inputs, "rsap_dfm", "cpu", dataset)
        train(model, model.settings, training, valid, Device.pick("cpu", "fp32"))


def _prepare_scoring(inputs: Inputs) -> tuple[nn.Module, Samples]:
    init_qlib(inputs.qlib_directory)
    handler = FilmHandler(start_time="2021-01-01", end_time="2021-12-31", sampling=1)
    samples, model = handler.get_samples(slice(None))[0], FusionRanker()
    model.inputs = ModelInputs(samples.feature_names, samples.window, samples.context_names)
    return _build_network(model, 0, "cpu"), samples


def scoring_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    network, samples = _prepare_scoring(inputs)
    with watch:
        return score_all([network], samples, Device.pick("cpu"))[:, 0]


def scoring_peer(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    network, samples = _prepare_scoring(inputs)
    network, stored = make_plain_copy(network), _store_windows(samples, "cpu")
    with watch:
        return _score_plain(network, stored, samples.days, "cpu")
