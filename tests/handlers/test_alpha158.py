import numpy as np
import pandas as pd
import pytest
from qlib.contrib.data.handler import Alpha158
from qlib.data.dataset import DatasetH, TSDatasetH

from qlib_film.errors import InputError
from qlib_film.handlers import Alpha158Handler, PanelDataset
from qlib_film.handlers.cloning import clone_dataset
from qlib_film.models.inputs import load_samples
from tests.helpers import SHORT_SEGMENTS, make_qlib_handler

PROCESSORS = [{"class": name, "kwargs": {"fields_group": "feature"}} for name in ("RobustZScoreNorm", "Fillna")]


def test_it_replaces_qlib_s_handler(reader):
    actual, expected = (
        DatasetH(make_qlib_handler(cls, stocks=3), SHORT_SEGMENTS) for cls in (Alpha158Handler, Alpha158)
    )
    for segment, key in [("train", "learn"), ("test", "infer"), (slice(None), "raw")]:
        frames = (dataset.prepare(segment, ["feature", "label"], key) for dataset in (actual, expected))
        pd.testing.assert_frame_equal(*frames, check_dtype=False, check_index_type=False, rtol=1e-4, atol=1e-4)


def test_a_label_expression_equals_the_label_options(reader):
    expression = make_qlib_handler(Alpha158Handler, label=[["Ref($open, -4) / Ref($open, -1) - 1"], ["LABEL0"]])
    options = make_qlib_handler(Alpha158Handler, label_price="open", horizon=3)
    pd.testing.assert_frame_equal(expression.fetch(col_set="label"), options.fetch(col_set="label"))
    assert expression.label_span == options.label_span == (1, 4)


def test_windows_equal_qlib_s_sampler_and_survive_a_clone(reader):
    handler = Alpha158Handler(instruments=["SH600000", "SH600001"], window=4, infer_processors=PROCESSORS)
    dataset = PanelDataset(handler, SHORT_SEGMENTS)
    samples, index = dataset.get_samples("test")
    expected, expected_index = load_samples(
        TSDatasetH(4, handler=handler, segments=SHORT_SEGMENTS), "test", "infer", None
    )
    assert index.equals(expected_index) and np.array_equal(samples.labels, expected.labels)
    assert samples.gather_windows(slice(None)).equal(expected.gather_windows(slice(None)))
    day, _ = clone_dataset(dataset, {"test": ("2016-06-30", "2016-06-30")}, sampling="month_end").get_samples("test")
    assert day.gather_windows(slice(None)).equal(samples.gather_windows(samples.days[-1]))
    refitted = clone_dataset(dataset, {"train": ("2016-02-01", "2016-05-31")})
    assert abs(refitted.prepare(slice("2016-02-01", "2016-05-31"))["MA20"].median()) < 1e-6


def test_processors_without_fit_dates_are_refused(reader):
    with pytest.raises(InputError, match="need fit_start_time"):
        Alpha158Handler(instruments=["SH600000"], infer_processors=PROCESSORS).fetch()
