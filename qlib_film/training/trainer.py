"""The training loop over seeds and epochs, with validation and checkpoints."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qlib_film.errors import InputError
from qlib_film.panel.samples import Samples, to_device
from qlib_film.training.checkpoints import load_checkpoint, save_checkpoint
from qlib_film.training.device import Device
from qlib_film.training.scheduling import run_round_robin
from qlib_film.training.scoring import score_all
from qlib_film.training.seed_trainer import Epoch, Phase, SeedTrainer, Settings, Trainable

__all__ = ["Epoch", "Phase", "Settings", "train"]


def _run_epoch(trainers: list[SeedTrainer], thread_count: int, is_serial: bool, on_step: Callable[[], None]) -> None:
    for group in [[trainer] for trainer in trainers] if is_serial else [trainers]:
        torch.manual_seed(group[0].derive_torch_seed())
        worker_count = min(torch.get_num_threads() // thread_count, len(group))
        run_round_robin((trainer.run_epoch(on_step) for trainer in group), worker_count, thread_count)


def train(
    model: Trainable,
    settings: Settings,
    samples: Samples,
    valid: Samples | None,
    device: Device,
    *,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
    on_step: Callable[[], None] = lambda: None,
    on_resume: Callable[[list[Epoch]], None] = lambda epochs: None,
    checkpoint_path: Path | None = None,
    initial_weights: Mapping[int, Mapping[str, Tensor]] | None = None,
    epoch_counts: Mapping[int, int] | None = None,
) -> list[SeedTrainer]:
    """Train one network per seed, leaving the caller's random state unchanged. Worker threads call `on_step`.

    `initial_weights` and `epoch_counts` are keyed by seed. The state is saved to `checkpoint_path` after each epoch,
    and training resumes from that file if it exists, so the path must be unique to these arguments.
    """
    samples, *validation = to_device(device.device, samples, *([] if valid is None else [valid]))
    weights, counts = initial_weights or {}, epoch_counts or {}
    # torch.manual_seed reseeds every GPU.
    with torch.random.fork_rng(range(torch.cuda.device_count()) if device.is_cuda else []):
        trainers = [
            SeedTrainer(model, seed, settings, samples, device, weights.get(seed), counts.get(seed))
            for seed in settings.seeds
        ]
        if checkpoint_path and checkpoint_path.exists():
            for trainer, state in zip(trainers, load_checkpoint(checkpoint_path), strict=True):
                trainer.set_state(state)
            on_resume([epoch for trainer in trainers for epoch in trainer.history])
        is_serial = trainers[0].graph_steps is None if device.is_cuda else trainers[0].uses_global_generator()
        # Fixed for the whole fit, since the thread count determines the order of floating-point sums.
        thread_count = max(torch.get_num_threads() // (1 if is_serial or device.is_cuda else len(trainers)), 1)
        while running := [trainer for trainer in trainers if not trainer.is_finished]:
            start_time = time.perf_counter()
            with device.use_matmul_precision(is_training=True):
                _run_epoch(running, thread_count, is_serial, on_step)
            speed = len(samples) * len(running) / (time.perf_counter() - start_time)
            networks = [trainer.averaged_network for trainer in running]
            scores = score_all(networks, validation[0], device).T if validation else np.zeros((len(running), 0))
            epochs = [trainer.finish_epoch(speed, row, valid) for trainer, row in zip(running, scores, strict=True)]
            if checkpoint_path:
                save_checkpoint(checkpoint_path, [trainer.get_state() for trainer in trainers])
            for epoch in epochs:
                on_epoch(epoch)
    for trainer in trainers:
        if not trainer.best_epoch:
            raise InputError(
                f"Seed {trainer.seed} has no validation Rank IC in any of its {len(trainer.history)} epochs: the "
                "scores or the labels are constant within every day. Lower `lr`, or check the features and labels."
            )
    return trainers
