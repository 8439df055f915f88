import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qlib_film.errors import InputError
from qlib_film.training import trainer as trainer_module
from qlib_film.training.batches import compute_batch_spans, shuffle_within_days
from qlib_film.training.device import Device
from qlib_film.training.optimisers import Optimiser, orthogonalise_
from qlib_film.training.schedules import compute_cosine_rate, compute_one_cycle_rate
from qlib_film.training.scoring import compute_rank_ic_statistics
from qlib_film.training.seed_trainer import SeedTrainer
from tests.model_cases import assert_equal_results, interrupt_after, make_model, make_samples, train_model

CPU = Device.pick("cpu", "fp32")


class NormalisingEncoder(nn.Module):
    """A custom encoder with buffers, which draws from torch's global generator."""

    def __init__(self, n_features, window, hidden, dropout):
        super().__init__()
        self.width = hidden
        self.layers = nn.Sequential(nn.Linear(n_features, hidden), nn.BatchNorm1d(hidden), nn.Dropout(dropout))

    def forward(self, windows):
        return self.layers(windows[:, -1])


@given(st.lists(st.integers(1, 400), min_size=1, max_size=8))
def test_a_batch_holds_one_day_and_only_tiny_ones_are_dropped(sizes):
    starts = np.cumsum([0, *sizes])
    day_of = np.repeat(np.arange(len(sizes)), sizes)[shuffle_within_days(starts, np.random.default_rng(0))]
    spans = compute_batch_spans(starts, 128)
    assert all(len(set(day_of[start:stop])) == 1 and stop - start <= 128 for start, stop in spans)
    assert np.diff(spans).sum() == sum(size - (size % 128 if size % 128 < 10 else 0) for size in sizes)


def test_schedules():
    assert [*map(compute_cosine_rate, (0, 0.5, 1))] == pytest.approx([1, 0.505, 0.01])
    assert [*map(compute_one_cycle_rate, (0, 0.1, 1))] == pytest.approx([0.1, 1, 0.01])


def test_the_schedule_advances_across_epochs(monkeypatch):
    rates = []
    monkeypatch.setattr(Optimiser, "apply_gradients", lambda self, gradients, lr: rates.append(lr))
    train_model(make_model("plain_gru", seeds=[1], lr=2.0))
    assert rates == pytest.approx([2 * (0.01 + 0.99 * (1 + np.cos(np.pi * step / 12)) / 2) for step in range(12)])


@pytest.mark.parametrize(
    ("name", "shape", "tolerance"),
    [("adamw", (24, 8), 1e-5), ("muon", (24, 4), 1e-5), ("muon", (24, 8), 0.03), ("muon", (8, 24), 0.03)],
)
def test_updates_equal_torch_with_gradient_clipping(name, shape, tolerance):
    """Torch's Muon computes in bf16. The gradient norms differ by step, so clipping changes the momentum."""
    torch.manual_seed(0)
    initial = torch.randn(shape)
    actual, expected = nn.Parameter(initial.clone()), nn.Parameter(initial.clone())
    optimiser, reference = Optimiser(name, [actual], 0.2, 1.0), torch.optim.AdamW([expected], 0.1, weight_decay=0.2)
    if name == "muon" and min(shape) >= 8:
        reference = torch.optim.Muon([expected], 0.1, 0.2, adjust_lr_fn="match_rms_adamw")
    for scale in (100, 0.01, 1, 0.03, 10):
        expected.grad = scale * torch.randn(shape)
        optimiser.apply_gradients([expected.grad], 0.1)
        nn.utils.clip_grad_norm_([expected], 1.0)
        reference.step()
    assert (actual - expected).norm() < tolerance * (expected - initial).norm()


def test_the_trainer_clips_to_max_grad_norm():
    model = make_model("plain_gru", optimiser="adamw", max_grad_norm=1e-3, n_epochs=1, seeds=[1])
    (trainer,) = train_model(model, make_samples([30]))
    first_moment = torch.cat([momentum.flatten() for momentum in trainer.optimisers[0].momenta])
    assert first_moment.norm().item() == pytest.approx(0.1 * 1e-3, rel=1e-3)


def test_padded_orthogonalisation_equals_one_matrix_at_a_time():
    torch.manual_seed(0)
    matrices = [torch.randn(shape) for shape in [(24, 8), (9, 30), (16, 16)]]
    expected = [matrix.clone() for matrix in matrices]
    orthogonalise_(matrices)
    for matrix in expected:
        orthogonalise_([matrix])
    torch.testing.assert_close(matrices, expected, atol=1e-4, rtol=0)


def test_the_kept_weights_are_the_exponential_moving_average():
    model, samples = make_model("plain_gru", average_epochs=0.25, lr=0.05), make_samples([12] * 16)
    trainer, weights = SeedTrainer(model, 1, model.settings, samples, CPU), []
    for _ in range(2):
        weights += [trainer.network.head[0].weight.detach().clone() for _ in trainer.run_epoch(lambda: None)]
        trainer.finish_epoch(0.0, np.zeros(0), None)
    expected = weights[0]
    for step, weight in enumerate(weights, 1):
        expected = expected.lerp(weight, 0.25 if step > 16 else min(4 / step, 1))
    torch.testing.assert_close(trainer.best_weights["head.0.weight"], expected)
    assert (expected - weights[-1]).abs().max() > 1e-3


def test_weight_averaging_keeps_batch_norm_statistics(monkeypatch):
    monkeypatch.setattr("qlib_film.models.fusion.resolve_config", lambda config: (NormalisingEncoder, {}))
    (trainer,) = train_model(make_model("film_tcn", encoder="a.B", average_epochs=1, seeds=[1]), validate=False)
    assert torch.equal(
        trainer.best_weights["encoder.layers.1.running_var"], trainer.network.encoder.layers[1].running_var
    )


@pytest.mark.parametrize("name", ["film_tcn", "gmu_lstm", "rsap_dfm"])
def test_concurrent_seeds_equal_seeds_trained_alone(name):
    barrier, threads, state = threading.Barrier(2, timeout=60), set(), torch.get_rng_state()

    def wait_for_other_thread():
        """Returns only if two threads are inside an epoch at once."""
        if len(threads) < 2:
            threads.add(threading.get_ident())
            barrier.wait()

    alone = [train_model(make_model(name, seeds=[seed]))[0] for seed in (1, 2)]
    torch.set_num_threads(2)
    try:
        concurrent = train_model(make_model(name), on_step=wait_for_other_thread)
    finally:
        torch.set_num_threads(1)
    assert_equal_results(concurrent, alone)
    assert len(threads) == 2 and torch.equal(state, torch.get_rng_state())
    assert not torch.equal(alone[0].best_scores, alone[1].best_scores)


@pytest.mark.parametrize("name", ["film_tcn", "rsap_dfm", "custom"])
def test_an_interrupted_fit_resumes_with_the_same_result(name, tmp_path, monkeypatch):
    monkeypatch.setattr("qlib_film.models.fusion.resolve_config", lambda config: (NormalisingEncoder, {}))
    options = {"n_epochs": 5, "early_stop": 3, "average_epochs": 0.5, "lr": 0.01}
    model = make_model("film_tcn", encoder="a.B", **options) if name == "custom" else make_model(name, **options)
    path, resumed_epochs, new_epochs = tmp_path / "checkpoint.pt", [], []
    with pytest.raises(KeyboardInterrupt):
        train_model(model, checkpoint_path=path, on_step=interrupt_after(19))
    resumed = train_model(model, checkpoint_path=path, on_resume=resumed_epochs.extend, on_epoch=new_epochs.append)
    assert_equal_results(resumed, train_model(model))
    assert {epoch.epoch for epoch in resumed_epochs} == {1, 2} and new_epochs[0].epoch == 3
    assert_equal_results(train_model(model, checkpoint_path=path, on_step=interrupt_after(0)), resumed)


def replace_validation_scores(monkeypatch, scores_by_epoch):
    remaining = iter(scores_by_epoch)
    monkeypatch.setattr(trainer_module, "score_all", lambda *_: next(remaining).numpy()[:, None])


def test_an_epoch_with_constant_scores_is_never_the_best(monkeypatch):
    labels = make_samples(seed=1).labels
    replace_validation_scores(monkeypatch, [labels * 0, -labels, labels * 0])
    (trainer,) = train_model(make_model("plain_gru", seeds=[1]))
    assert trainer.best_epoch == 2 and np.isnan(trainer.history[0].valid_rank_ic)
    replace_validation_scores(monkeypatch, [labels * 0] * 3)
    with pytest.raises(InputError, match="constant within every day"):
        train_model(make_model("plain_gru", seeds=[1]))


def test_a_day_with_constant_scores_counts_as_zero_unless_its_labels_are_missing():
    samples = make_samples([10, 10, 10, 10])
    scores, labels = samples.labels.numpy().copy(), samples.labels.clone()
    scores[10:], labels[30:] = 0, torch.nan
    assert compute_rank_ic_statistics(scores, replace(samples, labels=labels))[0] == pytest.approx(1 / 3)


def test_divergence_is_reported():
    samples = make_samples()
    with pytest.raises(InputError, match="diverged in epoch 1"):
        train_model(make_model("plain_gru"), replace(samples, labels=samples.labels * torch.inf))


@pytest.mark.parametrize(("name", "message"), [("cuda:63", "is not available"), ("gpu", "Unknown device")])
def test_an_unavailable_device_is_an_error(name, message):
    with pytest.raises(InputError, match=message):
        Device.pick(name)
