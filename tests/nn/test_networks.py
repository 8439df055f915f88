import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from speed import plain
from torch import nn

from qlib_film.models import RSAPDFM, FactorVAE, FusionRanker
from qlib_film.models.base import Inputs
from qlib_film.nn.fusions import GMU, FiLM
from qlib_film.nn.losses import compute_list_mle, compute_ranking_loss
from qlib_film.nn.noise import Dropout, use_generator
from qlib_film.nn.recurrent import compute_states
from qlib_film.nn.tcn import CausalBlock
from qlib_film.panel.samples import Samples


def build_network(model, window=60):
    model.inputs = Inputs(list("abcdefghijkl"), window, list("abcdefgh"))
    torch.manual_seed(0)
    return model.build()


@pytest.mark.parametrize(
    ("encoder", "fusion", "count"),
    [
        ("tcn", "concat", 69_697),
        ("tcn", "film", 82_241),
        ("itransformer", "concat", 207_617),
        ("itransformer", "film", 411_009),
        ("itransformer", "gmu", 810_241),
        ("lstm", "concat", 57_985),
        ("lstm", "film", 70_529),
    ],
)
def test_parameter_counts_equal_the_paper(encoder, fusion, count):
    assert sum(p.numel() for p in build_network(FusionRanker(encoder=encoder, fusion=fusion)).parameters()) == count


@pytest.mark.parametrize("window", [60, 7])
@pytest.mark.parametrize(
    "model",
    [
        FusionRanker(encoder="tcn"),
        FusionRanker(encoder="tcn", film_at="blocks"),
        FusionRanker(encoder="lstm", fusion="gmu"),
        FusionRanker(encoder="itransformer"),
        FusionRanker(encoder="itransformer", film_at="embedding"),
        RSAPDFM(),
        FactorVAE(),
    ],
)
def test_outputs_and_gradients_equal_plain_pytorch(model, window):
    tuned = build_network(model, window).eval()
    windows, context, weights = torch.randn(21, window, 12), torch.randn(21, 8), torch.randn(21)
    results = []
    for net in (tuned, plain.make_plain_copy(tuned)):
        scores = net(windows, context)
        results.append([scores, *torch.autograd.grad(scores @ weights, list(net.parameters()), materialize_grads=True)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
@given(stocks=st.integers(1, 400), steps=st.integers(1, 4), scale=st.sampled_from([0.01, 1, 100]), whole=st.booleans())
def test_numba_recurrent_loops_equal_torch(layer, stocks, steps, scale, whole):
    torch.manual_seed(stocks)
    cell, x, last = layer(3, 5), (scale * torch.randn(steps, 3, stocks)).requires_grad_(), steps if whole else 1
    weights, results = torch.randn(last, 5, stocks) / stocks / max(scale, 1), []
    for outputs in (compute_states(cell, x, last), cell(x.mT)[0][-last:].mT):
        results.append([outputs, *torch.autograd.grad((outputs * weights).sum(), [x, *cell.parameters()])])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    with torch.no_grad():
        assert torch.equal(compute_states(cell, x, last), results[0][0])


def test_stocks_shared_between_threads_give_the_same_gradient(monkeypatch):
    cell, x = nn.LSTM(3, 5), torch.randn(4, 3, 100, requires_grad=True)

    def compute_gradient():
        return torch.autograd.grad(compute_states(cell, x, 4).square().sum(), [x, *cell.parameters()])

    alone = compute_gradient()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(compute_gradient(), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_propagates_nan_within_one_stock_only(layer):
    x = torch.ones(4, 3, 2)
    x[0, 0, 1] = torch.nan
    assert compute_states(layer(3, 5), x, 1)[0].isnan().tolist() == [[False, True]] * 5


@given(window=st.sampled_from([1, 2, 3, 20, 60, 130]), gaps=st.lists(st.integers(0, 70), min_size=1, max_size=40))
def test_overlapping_windows_score_as_separate_ones(window, gaps):
    net, ends = build_network(FusionRanker(hidden=8), window).eval(), torch.tensor(gaps).cumsum(0) + window - 1
    panel, context, indices = torch.randn(ends[-1] + 1, 12), torch.randn(len(ends), 8), torch.randperm(len(ends))
    samples = Samples(panel, ends, window, context, torch.zeros(len(ends)), np.array([0, len(ends)]))
    shared = net.forward_overlapping(*samples.gather_overlapping(indices), context[indices])
    torch.testing.assert_close(
        shared, plain.make_plain_copy(net)(*samples.gather_batch(indices)[:2]), atol=1e-5, rtol=1e-4
    )


def test_the_tcn_gradient_passes_gradcheck_with_dropout():
    block = CausalBlock(3, 4, dilation=2, dropout=0.3).double()

    def apply_block(x):
        with use_generator(np.random.default_rng(0)):
            return block(x)

    assert torch.autograd.gradcheck(apply_block, torch.randn(6, 2, 3, dtype=torch.double, requires_grad=True))


def test_bf16_scores_are_close_and_rarely_tied():
    net, inputs = build_network(FusionRanker()).eval(), (torch.randn(64, 60, 12), torch.randn(64, 8))
    with torch.autocast("cpu", torch.bfloat16):
        bf16_scores = net(*inputs)
    assert np.corrcoef(bf16_scores.detach(), net(*inputs).detach())[0, 1] > 0.999 and len(bf16_scores.unique()) == 64


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(200_000))
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.005) and dropped.mean() == pytest.approx(
        1, abs=0.01
    )


def test_the_ranking_loss_equals_its_closed_form_for_two_stocks():
    scores, labels = torch.tensor([0.0, math.log(3)]), torch.tensor([1.0, 0.0])
    expected = 0.1 * math.log(4) / 2 + 0.9 * (1 + math.log(3) ** 2) / 2
    assert compute_ranking_loss(scores, labels, 0.1).item() == pytest.approx(expected)


@given(st.lists(st.tuples(st.floats(-50, 50), st.floats(-1, 1)), min_size=1, max_size=40))
def test_list_mle_equals_the_textbook_form(pairs):
    scores, labels = torch.tensor(pairs).T
    torch.testing.assert_close(
        compute_list_mle(scores, labels), plain.compute_list_mle(scores, labels), atol=1e-4, rtol=1e-4
    )


def test_networks_and_the_trainer_import_no_qlib():
    script = (
        "import sys, qlib_film.cli; assert not {'numpy', 'polars', 'rich'} & set(sys.modules);"
        "import qlib_film.training.trainer, qlib_film.nn.rsap, qlib_film.nn.ranker, qlib_film.nn.factor_vae;"
        "assert not {'qlib', 'polars', 'pydantic', 'mlflow', 'numba', 'triton'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_fusion_formulas():
    """Constant layers make gamma = 4 sigmoid(ln 3) = 3, beta = ln 3, the gate 3/4 and tanh(ln 3) = 4/5."""
    film, gmu = FiLM(2, 1, gamma_bound=4), GMU(2, 1)
    for layer in (film.generator[-1], gmu.gate, gmu.project):
        nn.init.zeros_(layer.weight)
        nn.init.constant_(layer.bias, math.log(3))
    encoded, context = torch.tensor([[1.0, -2.0]]), torch.ones(1, 1)
    torch.testing.assert_close(film(encoded, context), 3 * encoded + math.log(3))
    torch.testing.assert_close(gmu(encoded, context), 0.75 * encoded + 0.25 * 0.8)
