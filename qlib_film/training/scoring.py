"""Inference over samples, and its validation statistics."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qlib_film.nn.precision import is_fast_cuda_enabled
from qlib_film.panel.samples import Samples
from qlib_film.parallel import MAX_THREADS
from qlib_film.training.batches import compute_batch_spans
from qlib_film.training.device import Device
from qlib_film.training.graphs import GraphRunner, PaddedBatches
from qlib_film.training.scheduling import run_round_robin

# A CPU is fastest while a chunk's activations stay in its cache.
_CHUNK_SIZE = {"cpu": 128, "cuda": 8192}
# Sharing steps is faster once a panel row lies in this many windows. Its operations are small, so chunks are large.
_MIN_WINDOWS_PER_ROW, _OVERLAPPING_CHUNK_SIZE = 2, 512


def _score_day(network: nn.Module, samples: Samples, device: Device, day: slice, out: Tensor) -> Iterator[None]:
    """A network with a true `whole_day` attribute receives all of a day's stocks in one call."""
    size = day.stop - day.start if getattr(network, "whole_day", False) else _CHUNK_SIZE[device.device.type]
    for start in range(day.start, day.stop, size):
        chunk = slice(start, min(start + size, day.stop))
        with torch.no_grad(), device.autocast():
            out[chunk] = network(samples.gather_windows(chunk), samples.context[chunk])
        yield


def _score_overlapping(network: Any, samples: Samples, device: Device, chunk: Tensor, out: Tensor) -> Iterator[None]:
    with torch.no_grad(), device.autocast():
        out[chunk] = network.forward_overlapping(*samples.gather_overlapping(chunk), samples.context[chunk])
    yield


def _split_overlapping(network: nn.Module, samples: Samples) -> Sequence[Tensor]:
    """Return chunks of one stock's successive days, or none if sharing steps would not be faster."""
    if not getattr(network, "shares_steps", False) or samples.scaler or samples.ends.is_cuda:
        return ()
    ends, order = samples.ends.sort()
    row_count = samples.window + ends.diff().clamp(max=samples.window).sum()
    is_faster = row_count * _MIN_WINDOWS_PER_ROW <= len(samples) * samples.window
    return order.split(_OVERLAPPING_CHUNK_SIZE) if is_faster else ()


def _score_with_graphs(networks: list[nn.Module], samples: Samples, device: Device) -> Tensor:
    """Replay one CUDA graph per day and network. A `replayable` network takes padding weights as a third argument."""
    batches = PaddedBatches(samples, compute_batch_spans(samples.day_starts, None))
    scores = batches.weights.new_empty(len(networks), *batches.weights.shape)
    cursors = samples.ends.new_zeros(len(networks), 1)
    runners = [GraphRunner(device.device, index) for index in range(len(networks))]

    def score_next_day(index: int, padded_size: int) -> None:
        batch = batches.gather_batch(cursors[index], padded_size)
        with torch.no_grad(), device.autocast():
            day_scores = networks[index](batch.windows, batch.context, batch.weights).float()
        scores[index, :, :padded_size].index_copy_(0, cursors[index], day_scores[None])
        cursors[index].add_(1)

    for runner in runners:
        runner.wait_for_inputs()
    for padded_size in batches.padded_sizes:
        for index, runner in enumerate(runners):
            runner.run(padded_size, partial(score_next_day, index, padded_size))
    for runner in runners:
        runner.wait_until_done()
    return scores[:, batches.weights > 0].T


def _score_eagerly(networks: list[nn.Module], samples: Samples, device: Device) -> Tensor:
    with torch.no_grad(), device.autocast():
        shape = networks[0](*samples.gather_batch(slice(0, 1))[:2]).shape[1:]
    # Separately allocated outputs would fragment the heap between the freed activations.
    out = torch.empty(len(samples), len(networks), *shape, device=device.device)
    chunks = _split_overlapping(networks[0], samples)
    score: Callable[..., Iterator[None]] = _score_overlapping if chunks else _score_day
    jobs = (
        score(network, samples, device, part, out[:, index])
        for part in chunks or samples.days
        for index, network in enumerate(networks)
    )
    run_round_robin(jobs, 1 if device.is_cuda else min(torch.get_num_threads(), MAX_THREADS))
    return out


def score_all(networks: list[nn.Module], samples: Samples, device: Device) -> np.ndarray:
    """Return outputs of shape (samples, networks, ...). The networks share one architecture."""
    if not len(samples):
        return np.zeros((0, len(networks)), np.float32)
    networks = [network.eval() for network in networks]
    with device.use_matmul_precision(is_training=False):
        if not (is_fast_cuda_enabled(device.device) and getattr(networks[0], "replayable", False)):
            return _score_eagerly(networks, samples, device).cpu().numpy()
        scores = _score_with_graphs(networks, samples, device).cpu().numpy()
    # The allocator does not reuse the private memory pools of deleted graphs.
    torch.cuda.empty_cache()
    return scores


def compute_daily_rank_ic(scores: np.ndarray, samples: Samples) -> np.ndarray:
    """Return the Rank IC of each day on which it is defined."""
    from qlib_film.stats import correlation  # It imports Numba, which scoring alone does not need.

    values = correlation.compute_daily_rank_ic(scores, samples.labels.cpu().numpy(), samples.day_starts)
    return values[np.isfinite(values)]


def compute_rank_ic_statistics(scores: np.ndarray, samples: Samples) -> tuple[float, float]:
    """Return the mean daily Rank IC and its ICIR, or NaN for both if no day has a Rank IC.

    A day with constant scores but varying labels counts as 0, so a model cannot win on the few days that it ranks.
    """
    daily = compute_daily_rank_ic(scores, samples)
    if not len(daily):
        return np.nan, np.nan
    if len(daily) < len(samples.day_starts) - 1:
        rankable_day_count = len(compute_daily_rank_ic(samples.labels.cpu().numpy(), samples))
        daily = np.pad(daily, (0, rankable_day_count - len(daily)))
    mean, deviation = float(daily.mean()), float(daily.std(ddof=1)) if len(daily) > 1 else 0.0
    return mean, mean / deviation if deviation else 0.0
