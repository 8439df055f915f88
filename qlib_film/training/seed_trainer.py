"""The training state of one seed, and its steps: eager, or replayed as CUDA graphs."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from qlib_film.errors import InputError
from qlib_film.nn.noise import use_generator
from qlib_film.nn.precision import is_fast_cuda_enabled
from qlib_film.panel.samples import Batch, Samples
from qlib_film.training.batches import MIN_RANKED_STOCKS, compute_batch_spans, shuffle_within_days
from qlib_film.training.device import Device
from qlib_film.training.graphs import GraphRunner, PaddedBatches
from qlib_film.training.optimisers import Optimiser
from qlib_film.training.schedules import SCHEDULES
from qlib_film.training.scoring import compute_rank_ic_statistics


class Phase(NamedTuple):
    """One update within a step: it draws its own batch, and applies the gradient of `loss` to `parameters` only.

    Set `replayable` if `loss` honours `Batch.weights` and never reads a tensor's value on the host. A GPU then
    replays it as a CUDA graph, for all seeds concurrently.
    """

    parameters: list[nn.Parameter]
    loss: Callable[[Batch], Tensor]
    replayable: bool = False


class Trainable(Protocol):
    """What a model supplies. Its network maps windows and context to scores."""

    def build(self) -> nn.Module: ...

    def phases(self, network: nn.Module) -> list[Phase]: ...


@dataclass(frozen=True, kw_only=True)
class Settings:
    n_epochs: int
    early_stop: int
    lr: float
    seeds: Sequence[int]
    batch_size: int | None = None
    optimiser: str = "adamw"
    schedule: str = "cosine"
    weight_decay: float = 1e-3
    max_grad_norm: float = 1.0
    average_epochs: float = 0.0


class Epoch(NamedTuple):
    seed: int
    epoch: int
    loss: float
    valid_rank_ic: float
    valid_rank_icir: float
    samples_per_second: float


class SeedTrainer:
    """One seed's network, optimisers, batch order and best weights.

    `epoch_count` replaces early stopping. The learning rate schedule still spans `settings.n_epochs`, so the result
    is the network that a validated fit has after that many epochs.
    """

    def __init__(
        self,
        model: Trainable,
        seed: int,
        settings: Settings,
        samples: Samples,
        device: Device,
        initial_weights: Mapping[str, Tensor] | None = None,
        epoch_count: int | None = None,
    ) -> None:
        self.seed, self.settings, self.samples, self.device = seed, settings, samples, device
        self.epoch_count, self.spans = epoch_count, compute_batch_spans(samples.day_starts, settings.batch_size)
        if not len(self.spans):
            raise InputError(f"No training day has {MIN_RANKED_STOCKS} stocks with labels. Use a larger pool.")
        torch.manual_seed(seed)
        network = model.build()
        if initial_weights is not None:
            network.load_state_dict(initial_weights)
        self.averaged_network = (copy.deepcopy(network) if settings.average_epochs else network).to(device.device)
        self.network = network.to(device.device)
        self.averaged_parameters: list[Tensor] = list(self.averaged_network.parameters())
        self.parameters: list[Tensor] = list(self.network.parameters())
        self.phases = model.phases(self.network)
        self.optimisers = [
            Optimiser(settings.optimiser, phase.parameters, settings.weight_decay, settings.max_grad_norm)
            for phase in self.phases
        ]
        self.total_loss = torch.zeros((), device=device.device)
        self.history: list[Epoch] = []
        self.best_epoch, self.best_scores = 0, torch.zeros(0)
        self.best_weights: dict[str, Tensor] = {}
        self.graph_steps: _GraphSteps | None = None
        if is_fast_cuda_enabled(device.device) and all(phase.replayable for phase in self.phases):
            runner = GraphRunner(device.device, list(settings.seeds).index(seed))
            self.graph_steps = _GraphSteps(runner, samples, self.spans, len(self.phases))

    @property
    def is_finished(self) -> bool:
        done, settings = len(self.history), self.settings
        if self.epoch_count:
            return done >= self.epoch_count
        return done >= settings.n_epochs or done - self.best_epoch >= settings.early_stop

    def uses_global_generator(self) -> bool:
        """Return whether a custom layer draws from torch's global CPU generator, which threads would race for."""
        state = torch.get_rng_state()
        with use_generator(np.random.default_rng(0)), torch.no_grad():
            copy.deepcopy(self.network).train()(*self.samples.gather_batch(slice(*self.spans[0]))[:2])
        return not torch.equal(state, torch.get_rng_state())

    def derive_torch_seed(self) -> int:
        """Return the seed of torch's generators for the next epoch."""
        return int(np.random.SeedSequence([self.seed, len(self.history)]).generate_state(1)[0])

    def update_phase(self, index: int, batch: Batch, lr: float | Tensor, average_rate: float | Tensor) -> None:
        """Apply phase `index`. The last phase also adds to `total_loss` and updates the moving average."""
        phase = self.phases[index]
        with self.device.autocast():
            loss = phase.loss(batch)
        self.optimisers[index].apply_gradients(torch.autograd.grad(loss, phase.parameters, allow_unused=True), lr)
        if index < len(self.phases) - 1:
            return
        with torch.no_grad():
            self.total_loss += loss
            if self.settings.average_epochs:
                differences = torch._foreach_sub(self.parameters, self.averaged_parameters)
                torch._foreach_mul_(differences, average_rate)
                torch._foreach_add_(self.averaged_parameters, differences)

    def _compute_rates(self) -> list[tuple[float, float]]:
        """Return the learning rate and the moving average's rate for each step of the next epoch."""
        settings, step_count = self.settings, len(self.spans)
        first, total = len(self.history) * step_count, max(settings.n_epochs, self.epoch_count or 0) * step_count
        min_rate = 1 / (settings.average_epochs * step_count) if settings.average_epochs else 1.0
        # The early rates are higher, so that the initial weights decay out of the average.
        return [
            (settings.lr * SCHEDULES[settings.schedule](step / total), min(max(min_rate, 4 / (step + 1)), 1.0))
            for step in range(first, first + step_count)
        ]

    def run_epoch(self, on_step: Callable[[], None]) -> Iterator[None]:
        """Yield after each step. Randomness depends on the seed and the epoch only, so checkpoints need not hold it."""
        shuffler, noise = (
            np.random.Generator(np.random.SFC64([self.seed, stream, len(self.history)])) for stream in range(2)
        )
        order = torch.from_numpy(shuffle_within_days(self.samples.day_starts, shuffler)).to(self.device.device)
        spans = [shuffler.permutation(self.spans) for _ in self.phases]
        self.network.train()
        self.total_loss.zero_()
        rates = self._compute_rates()
        if self.graph_steps:
            steps = self.graph_steps.run_steps(self.update_phase, order, spans, rates, self.derive_torch_seed())
        else:
            steps = self._run_eager_steps(order, spans, rates, noise)
        for _ in steps:
            on_step()
            yield
        if not self.total_loss.isfinite():
            raise InputError(f"Training diverged in epoch {len(self.history) + 1} of seed {self.seed}. Lower `lr`.")
        for averaged, current in zip(self.averaged_network.buffers(), self.network.buffers(), strict=True):
            averaged.copy_(current)

    def _run_eager_steps(
        self, order: Tensor, spans: list[np.ndarray], rates: list[tuple[float, float]], noise: np.random.Generator
    ) -> Iterator[None]:
        for step_spans, step_rates in zip(np.stack(spans, axis=1).tolist(), rates, strict=True):
            with use_generator(noise):
                for index, (start, stop) in enumerate(step_spans):
                    self.update_phase(index, self.samples.gather_batch(order[start:stop]), *step_rates)
            yield

    def finish_epoch(self, speed: float, scores: np.ndarray, valid: Samples | None) -> Epoch:
        """Record the epoch, and keep its weights if it is the best. Without `valid`, the latest epoch is the best."""
        rank_ic, rank_icir = (np.nan, np.nan) if valid is None else compute_rank_ic_statistics(scores, valid)
        best_rank_ic = self.history[self.best_epoch - 1].valid_rank_ic if self.best_epoch else -np.inf
        loss = float(self.total_loss) / len(self.spans)
        self.history.append(Epoch(self.seed, len(self.history) + 1, loss, rank_ic, rank_icir, speed))
        if valid is None or rank_ic > best_rank_ic:
            self.best_epoch, self.best_scores = len(self.history), torch.tensor(scores)
            weights = self.averaged_network.state_dict()
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in weights.items()}
        return self.history[-1]

    def _list_state_tensors(self) -> list[Tensor]:
        weights = [*self.network.state_dict().values(), *self.averaged_network.state_dict().values()]
        return weights + [tensor for optimiser in self.optimisers for tensor in optimiser.state]

    def get_state(self) -> dict[str, Any]:
        return {
            "tensors": self._list_state_tensors(),
            "history": [tuple(epoch) for epoch in self.history],
            "best": (self.best_epoch, self.best_scores, self.best_weights),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip(self._list_state_tensors(), state["tensors"], strict=True):
            tensor.copy_(saved)
        self.history = [Epoch(*epoch) for epoch in state["history"]]
        self.best_epoch, self.best_scores, self.best_weights = state["best"]


class _GraphSteps:
    """An epoch's batches and rates as device tables, which replayed graphs index with a step counter."""

    def __init__(self, runner: GraphRunner, samples: Samples, spans: np.ndarray, phase_count: int) -> None:
        self.runner, self.batches = runner, [PaddedBatches(samples, spans) for _ in range(phase_count)]
        self.rates, self.cursor = torch.empty(len(spans), 2, device=samples.ends.device), samples.ends.new_zeros(1)

    def run_steps(
        self,
        update_phase: Callable[..., None],
        order: Tensor,
        spans: list[np.ndarray],
        rates: list[tuple[float, float]],
        torch_seed: int,
    ) -> Iterator[None]:
        def run_phase(index: int, padded_size: int) -> None:
            batch = self.batches[index].gather_batch(self.cursor, padded_size)
            update_phase(index, batch, *self.rates.index_select(0, self.cursor)[0])
            if index == len(self.batches) - 1:
                self.cursor += 1

        for batches, phase_spans in zip(self.batches, spans, strict=True):
            batches.load_spans(phase_spans, order)
        self.rates.copy_(torch.tensor(rates))
        self.cursor.zero_()
        self.runner.generator.manual_seed(torch_seed)
        self.runner.wait_for_inputs()
        for padded_sizes in zip(*(batches.padded_sizes for batches in self.batches), strict=True):
            for key in enumerate(padded_sizes):
                self.runner.run(key, partial(run_phase, *key))
            yield
        self.runner.wait_until_done()
