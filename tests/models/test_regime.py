"""RegimeFiLM: what couples the stocks of a day, and that it learns."""

import pytest
import torch

from qlib_film.errors import InputError
from qlib_film.models import RegimeFiLM
from qlib_film.nn.regime_film import GroupAttention, RegimeFiLMNetwork
from qlib_film.stats.metrics import compute_daily_ic
from tests.helpers import make_alpha360_dataset, make_film_dataset


def make_network(**options):
    torch.manual_seed(0)
    sizes = {"hidden": 8, "encoder_hidden": 4, "n_regimes": 2, "n_groups": 3, "dropout": 0.0}
    return RegimeFiLMNetwork(3, 5, **sizes | options).eval(), torch.randn(12, 6, 3), torch.randn(12, 5)


@pytest.mark.parametrize(("n_regimes", "n_groups", "is_coupled"), [(2, 0, True), (0, 3, True), (0, 0, False)])
def test_other_stocks_reach_a_score_only_through_the_regime_and_the_attention(n_regimes, n_groups, is_coupled):
    network, windows, context = make_network(n_regimes=n_regimes, n_groups=n_groups)
    changed = torch.cat([context[:1], context[1:] + 3])
    difference = (network(windows, context)[0] - network(windows, changed)[0]).abs()
    assert (difference > 1e-6) == is_coupled


def test_scores_ignore_stock_order_and_padding():
    network, windows, context = make_network()
    expected, order = network(windows[:9], context[:9]), torch.randperm(9)
    torch.testing.assert_close(network(windows[order], context[order]), expected[order])
    weights = torch.tensor([1 / 9] * 9 + [0] * 3)
    torch.testing.assert_close(network(windows, context, weights)[:9], expected)


def test_attention_with_separated_groups_gives_each_stock_the_mean_of_its_group():
    attention = GroupAttention(3, 2)
    with torch.no_grad():
        attention.affinity.weight.copy_(torch.tensor([[50.0, 0, 0], [0, 50, 0]]))
        attention.value.weight.copy_(torch.eye(3))
        attention.value.bias.zero_()
    states = torch.tensor([[1.0, 0, 2], [1, 0, 4], [0, 1, 10]])
    assert attention(states)[:, 2].tolist() == pytest.approx([3, 3, 10])


def test_it_learns_the_planted_signal(reader):
    dataset = make_film_dataset(window=3, sampling="week_end", fundamentals=["roe_avg", "np_margin"])
    model = RegimeFiLM(hidden=16, encoder_hidden=8, seeds=[0], n_epochs=3, lr=0.01).fit(dataset)
    labels = dataset.prepare("test", "label").iloc[:, 0]
    assert compute_daily_ic(model.predict(dataset), labels)["Rank IC"].mean() > 0.1


def test_a_dataset_without_context_is_refused(reader):
    with pytest.raises(InputError, match="needs a context"):
        RegimeFiLM().fit(make_alpha360_dataset(window=3))
