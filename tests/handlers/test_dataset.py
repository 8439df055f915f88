import subprocess
import sys

import pandas as pd
import pytest
import qlib

from qlib_film.errors import InputError
from qlib_film.handlers import FilmHandler, PanelDataset
from qlib_film.handlers.cloning import clone_dataset, copy_without_data
from tests.helpers import SEGMENTS, make_alpha360_dataset, make_film_dataset

SMALL = {"window": 2, "features": ["ret5"], "fundamentals": []}


def list_dates(dataset, segment):
    return dataset.prepare(segment, "label").index.unique("datetime").strftime("%F")


def test_segments_are_month_ends_purged_and_clipped(reader, capsys):
    dataset = make_film_dataset(SEGMENTS | {"test": ("2019-01-01", "2024-12-31")}, **SMALL)
    edges = [list_dates(dataset, "train")[-1], *list_dates(dataset, "valid")[[0, -1]], list_dates(dataset, "test")[-1]]
    assert edges == ["2017-11-30", "2018-01-31", "2018-11-30", "2020-12-31"]
    assert "clipped from 2019-01-01 to 2024-12-31" in capsys.readouterr().err


@pytest.mark.parametrize(("label_price", "last_date"), [(None, "2018-12-24"), ("vwap", "2018-12-21")])
def test_the_last_validation_label_ends_on_the_segment_s_last_day(reader, label_price, last_date):
    segments = {"valid": ("2018-12-01", "2018-12-28")}
    dataset = make_film_dataset(segments, sampling=1, horizon=4, label_price=label_price, **SMALL)
    assert list_dates(dataset, "valid")[-1] == last_date


def test_the_segments_extend_the_handler_s_dates(reader, capsys):
    dataset = make_film_dataset(start_time="2016-01-01", end_time="2019-06-30", **SMALL)
    assert list_dates(dataset, "test")[-1] == "2020-12-31" and list_dates(dataset, "train")[0] < "2015"
    assert "extend the handler's end_time from 2019-06-30 to 2020-12-31" in capsys.readouterr().err


def test_a_configured_handler_without_dates_follows_the_segments(reader):
    config = {"class": "FilmHandler", "module_path": "qlib_film.handlers", "kwargs": SMALL}
    dataset = PanelDataset(config, {"test": ("2019-01-01", "2019-03-31")})
    assert len(dataset.handler.fetch().index.unique("datetime")) == 3
    dataset.config(segments={"test": ("2019-01-01", None)})
    assert list_dates(dataset, "test")[-1] == "2020-12-31"


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ({"test": ("2021-01-01", "2021-12-31")}, "Segment test .* has no samples"),
        ({"valid": ("2017-06-01", "2018-12-31")}, "must start after 2017-12-31"),
        ({"valid": "2018"}, "must be .first date, last date."),
    ],
)
def test_invalid_segments_are_refused(reader, segments, message):
    with pytest.raises(InputError, match=message):
        make_film_dataset(SEGMENTS | segments, **SMALL)


def test_a_missing_directory_is_named():
    qlib.init(provider_uri="nowhere")
    with pytest.raises(InputError, match=r"No Qlib data in .*qlib-film convert"):
        PanelDataset(FilmHandler(), SEGMENTS)


def test_a_clone_shares_the_panel_and_equals_a_fresh_build(reader):
    dataset = make_alpha360_dataset(window=3)
    segments = {"train": ("2016-02-01", "2016-04-30"), "test": ("2016-05-01", "2016-05-31")}
    shared, fresh = (clone_dataset(source, segments) for source in (dataset, copy_without_data(dataset)))
    assert shared.handler.panel is dataset.handler.panel is not fresh.handler.panel
    pd.testing.assert_frame_equal(shared.handler.fetch(), fresh.handler.fetch(), check_exact=True)

    june = {"test": ("2016-06-01", "2016-06-30")}
    scoring = clone_dataset(copy_without_data(shared), june, data_from=dataset)
    assert scoring.handler.panel is dataset.handler.panel
    assert (scoring.handler.statistics == shared.handler.statistics).all()
    assert clone_dataset(dataset, june, sampling=2).handler.panel is not dataset.handler.panel
    assert list_dates(clone_dataset(dataset, {"test": ("2016-06-01", "2016-07-05")}), "test")[-1] == "2016-07-05"


def test_handlers_import_no_torch():
    script = "import sys, qlib_film.handlers.cloning; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
