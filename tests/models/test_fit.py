"""Early stopping, fixed epoch counts, warm starts and checkpoints, through `PanelModel.fit`."""

import pickle

import pandas as pd
import pytest

from qlib_film.errors import InputError
from qlib_film.models import FusionRanker, base
from qlib_film.tracking.cache import use_checkpoint_directory
from qlib_film.training.optimisers import Optimiser
from tests.helpers import SEGMENTS, make_film_dataset

OPTIONS = {"encoder": "lstm", "hidden": 8, "n_epochs": 3, "lr": 0.003, "seeds": [1, 2], "device": "cpu"}


def make_dataset(segments=SEGMENTS, window=4):
    return make_film_dataset(segments, window=window, start_time="2016-07-01")


def test_early_stopping_keeps_the_best_epoch(reader, capsys):
    dataset = make_dataset()
    model = FusionRanker(**OPTIONS | {"n_epochs": 50, "early_stop": 2, "seeds": [1]}).fit(dataset)
    curve = model.history["valid_rank_ic"]
    assert len(curve) == curve.idxmax() + 3 < 50 and model.best_epochs == {1: len(curve) - 2}
    pairs = dataset.prepare("valid", "label").assign(score=model.predict(dataset, "valid"))
    daily = pairs.groupby("datetime").apply(lambda day: day["score"].corr(day["label"], method="spearman"))
    assert [curve.max(), model.valid_rank_ic] == pytest.approx([daily.mean()] * 2, abs=1e-6)
    log = capsys.readouterr().err
    assert "on cpu" in log and "samples/s" in log


def test_the_best_epoch_counts_reproduce_a_validated_fit_without_a_valid_segment(reader):
    dataset, options = make_dataset(), OPTIONS | {"n_epochs": 20, "early_stop": 1}
    validated = FusionRanker(**options).fit(dataset)
    epochs = pickle.loads(pickle.dumps(validated)).best_epochs
    assert max(epochs.values()) < 20 and FusionRanker().best_epochs == {}
    fixed = FusionRanker(**options).fit(make_dataset({"train": SEGMENTS["train"]}), epochs=epochs)
    assert fixed.predict(dataset).equals(validated.predict(dataset)) and fixed.best_epochs == epochs
    with pytest.raises(InputError, match=r"for each seed in \[1, 2\]"):
        fixed.fit(dataset, epochs={1: 2})


def test_a_warm_start_begins_with_the_same_seed_weights(reader):
    dataset = make_dataset()
    source = FusionRanker(**OPTIONS).fit(dataset)
    model = FusionRanker(**OPTIONS | {"lr": 1e-9, "seeds": [2, 1]}).fit(dataset, epochs=1, warm_start=source)
    pd.testing.assert_frame_equal(model.predict_seeds(dataset), source.predict_seeds(dataset)[[2, 1]], atol=1e-5)
    for options, message in [({"hidden": 12}, "another architecture"), ({"seeds": [3]}, "no weights for seed 3")]:
        with pytest.raises(InputError, match=message):
            FusionRanker(**OPTIONS | options).fit(dataset, warm_start=source)
    with pytest.raises(InputError, match="other inputs"):
        FusionRanker(**OPTIONS).fit(make_dataset(window=5), warm_start=source)


def test_a_warm_start_with_epochs_decays_from_a_third_of_the_learning_rate(reader, monkeypatch):
    dataset, options = make_dataset(), OPTIONS | {"lr": 0.003, "seeds": [1], "schedule": "cosine"}
    source, rates = FusionRanker(**options).fit(dataset, epochs=1), []
    monkeypatch.setattr(Optimiser, "apply_gradients", lambda self, gradients, lr: rates.append(lr))
    FusionRanker(**options | {"n_epochs": 20}).fit(dataset, epochs=2, warm_start=source)
    assert rates[0] == pytest.approx(0.001) and rates[len(rates) // 2] == pytest.approx(0.0005, rel=0.02)
    assert rates[-1] < 0.0001


def test_fit_resumes_from_its_own_checkpoint_only(reader, tmp_path, monkeypatch, capsys):
    def interrupt(epoch):
        raise KeyboardInterrupt

    dataset = make_dataset()
    expected = FusionRanker(**OPTIONS).fit(dataset)
    with use_checkpoint_directory(tmp_path / "checkpoints"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(base, "_report_epoch", interrupt)
            FusionRanker(**OPTIONS).fit(dataset)
        FusionRanker(**OPTIONS | {"lr": 0.01}).fit(dataset)
        assert "Resuming" not in capsys.readouterr().err
        resumed = FusionRanker(**OPTIONS).fit(dataset)
    assert "Resuming from the checkpoint after epoch 1" in capsys.readouterr().err
    assert resumed.predict(dataset).equals(expected.predict(dataset))
    assert resumed.history.iloc[:, :-1].equals(expected.history.iloc[:, :-1])
    assert resumed.valid_rank_ic == expected.valid_rank_ic
