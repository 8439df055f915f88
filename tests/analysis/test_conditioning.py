import numpy as np
import pytest

from qlib_film.analysis import conditioning
from qlib_film.evaluation.film_record import find_fusion_ranker
from qlib_film.models import Blend, FusionRanker
from tests.helpers import make_film_dataset


def test_importance_and_modulation_find_the_planted_fundamental(reader):
    dataset = make_film_dataset(window=4, features=["turn20"], sampling=5, fundamentals=["np_margin", "total_share"])
    model = FusionRanker(encoder="lstm", hidden=16, dropout=0.1, lr=0.01, n_epochs=3, seeds=[1, 2]).fit(dataset)
    samples, index = dataset.get_samples("test")
    importance = conditioning.compute_importance(model, samples, repeats=2)
    drops = importance.groupby(["method", "fundamental"])["rank_ic_drop"]
    assert drops.size().to_list() == [4, 4, 2, 2]
    assert (drops.mean()[:, "np_margin"] > 0.1).all() and (drops.mean()[:, "total_share"].abs() < 0.05).all()
    table = conditioning.compute_modulation(model, samples, index)
    gammas = np.concatenate(
        [net.fusion.compute_gamma_beta(samples.context)[0].detach() for net in model.load_networks()]
    )
    assert table.iloc[0][["gamma", "gamma_std"]].to_list() == pytest.approx([gammas.mean(), gammas.std()], abs=1e-4)
    assert table.loc["np_margin"].index.to_list() == [1, 2, 3, 4, 5]


def test_a_blend_is_explained_by_its_first_ranker_with_a_context():
    ranker = {"class": "FusionRanker", "module_path": "qlib_film.models"}
    blend = Blend(members={fusion: ranker | {"kwargs": {"fusion": fusion}} for fusion in ("none", "gmu", "film")})
    assert find_fusion_ranker(blend) is blend.members["gmu"]
    assert find_fusion_ranker(blend.members["none"]) is None
