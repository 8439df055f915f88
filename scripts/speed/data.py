"""The dataset rows: from a Qlib directory to a dataset that is ready to train on."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from qlib.contrib.data.handler import Alpha360
from qlib.data.dataset import DatasetH, TSDatasetH
from qlib.data.dataset.handler import DataHandlerLP

from qlib_film.handlers import Alpha360Handler, FilmHandler, PanelDataset
from qlib_film.market.reader import QlibDataReader
from speed.inputs import ALPHA360_SEGMENTS, FILM_SEGMENTS, Inputs, Stopwatch, get_handler_dates, init_qlib

_GAIN, _LOSS = "Mean(Greater($change, 0), 14)", "Mean(Greater(0 - $change, 0), 14)"
FILM_EXPRESSIONS = {
    "ret1": "$change",
    "ret5": "$close / Ref($close, 5) - 1",
    "ret20": "$close / Ref($close, 20) - 1",
    "vol20": "Std($change, 20)",
    "vol60": "Std($change, 60)",
    "ma5_20": "Mean($close, 5) / Mean($close, 20) - 1",
    "ma20_60": "Mean($close, 20) / Mean($close, 60) - 1",
    "volume_ratio": "$volume * $factor / Ref(Mean($volume * $factor, 20), 1)",
    "turn20": "Mean($turn, 20)",
    "hl_range": "($high - $low) / $close",
    "rsi14": f"100 - 100 / (1 + {_GAIN} / ({_LOSS} + 1e-8))",
    "pct_chg": "100 * $change",
}
_RANK_LABELS = [{"class": "DropnaLabel"}, {"class": "CSRankNorm", "kwargs": {"fields_group": "label"}}]
_COMPARED_DAY = "2019-12-31"


def _make_feature_processors(*names: str) -> list[dict[str, Any]]:
    return [{"class": name, "kwargs": {"fields_group": "feature"}} for name in names]


def _prepare_dataset(handler: Any, segments: dict[str, Any]) -> PanelDataset:
    dataset = PanelDataset(handler, segments)
    for name in segments:
        dataset.get_samples(name, "learn" if name == "train" else "infer")
    return dataset


def _fetch_compared_day(dataset: DatasetH, directory: Path) -> pd.DataFrame:
    """Drop suspended stocks, for which only Qlib has a row."""
    rows = dataset.handler.fetch(slice(_COMPARED_DAY, _COMPARED_DAY), col_set="feature").droplevel("datetime")
    reader = QlibDataReader(directory)
    day = int(np.searchsorted(reader.days, np.datetime64(_COMPARED_DAY)))
    return rows[np.isfinite(reader.read_many(list(rows.index), "close", day, day + 1)[:, 0])].sort_index()


def film_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    init_qlib(inputs.qlib_directory)
    with watch:
        dataset = _prepare_dataset(FilmHandler(**get_handler_dates(FILM_SEGMENTS)), FILM_SEGMENTS)
    return _fetch_compared_day(dataset, inputs.qlib_directory)[list(FILM_EXPRESSIONS)].to_numpy()


def film_peer(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    init_qlib(inputs.qlib_directory)
    fields = {
        "feature": (list(FILM_EXPRESSIONS.values()), list(FILM_EXPRESSIONS)),
        "label": (["Ref($close, -20) / $close - 1"], ["label"]),
    }
    with watch:
        handler = DataHandlerLP(
            "csi_all",
            **get_handler_dates(FILM_SEGMENTS),
            data_loader={"class": "QlibDataLoader", "kwargs": {"config": fields}},
            infer_processors=_make_feature_processors("CSRankNorm", "Fillna"),
            learn_processors=_RANK_LABELS,
        )
        dataset = TSDatasetH(handler=handler, segments=FILM_SEGMENTS, step_len=60)
        for name in FILM_SEGMENTS:
            dataset.prepare(name, ["feature", "label"], "learn" if name == "train" else "infer")
    return _fetch_compared_day(dataset, inputs.qlib_directory).to_numpy() / 3.46


def _get_csi300_instruments(inputs: Inputs) -> str | list[str]:
    init_qlib(inputs.standard_directory)
    if inputs.every == 1 or inputs.standard_directory == inputs.qlib_directory:
        return "csi300"
    return sorted(QlibDataReader(inputs.standard_directory).read_pool("csi300"))[:: inputs.every]


def alpha360_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    pool = _get_csi300_instruments(inputs)
    with watch:
        dataset = _prepare_dataset(
            Alpha360Handler(instruments=pool, **get_handler_dates(ALPHA360_SEGMENTS)), ALPHA360_SEGMENTS
        )
    return _fetch_compared_day(dataset, inputs.standard_directory).to_numpy()


def alpha360_peer(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    pool, (start, end) = _get_csi300_instruments(inputs), ALPHA360_SEGMENTS["train"]
    processors = _make_feature_processors("RobustZScoreNorm", "Fillna")
    with watch:
        handler = Alpha360(
            pool,
            **get_handler_dates(ALPHA360_SEGMENTS),
            fit_start_time=start,
            fit_end_time=end,
            infer_processors=processors,
            learn_processors=_RANK_LABELS,
        )
        dataset = DatasetH(handler, ALPHA360_SEGMENTS)
        for name in ALPHA360_SEGMENTS:
            dataset.prepare(name, ["feature", "label"], "learn" if name == "train" else "infer")
    return _fetch_compared_day(dataset, inputs.standard_directory).to_numpy()
