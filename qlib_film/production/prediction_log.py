"""The append-only log of a live model's predictions: one Parquet file for each, never rewritten."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from qlib_film.errors import InputError
from qlib_film.portfolio.schedule import Sampling

FORMAT_VERSION = 1
_METADATA_KEY = b"qlib_film"


@dataclass(frozen=True)
class PredictionMetadata:
    """What `monitor` needs to evaluate a prediction without loading its model.

    `label_span` gives the days after `date` on which the label's return starts and ends. `sampling` is the handler's
    option. `inputs` maps each data field to the columns of `measure_inputs`.
    """

    date: str
    run_id: str
    version: int
    last_fitted_date: str
    label_span: tuple[int, int]
    sampling: Sampling
    inputs: dict[str, dict[str, float]]
    created_at: str = field(default_factory=lambda: pd.Timestamp.now("UTC").isoformat(timespec="seconds"))
    format: int = FORMAT_VERSION


@dataclass(frozen=True)
class LoggedPrediction:
    metadata: PredictionMetadata
    scores: pd.Series
    """Indexed by instrument."""


def _read_prediction(path: Path) -> LoggedPrediction:
    try:
        table = pq.ParquetFile(path).read()
        metadata = json.loads((table.schema.metadata or {})[_METADATA_KEY])
    except (pa.ArrowInvalid, KeyError):
        raise InputError(f"{path} is not a logged prediction. Restore it, or move it out of {path.parent}.") from None
    if metadata["format"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer qlib_film. Upgrade the package.")
    scores = table.to_pandas().set_index("instrument")["score"]
    return LoggedPrediction(PredictionMetadata(**metadata | {"label_span": tuple(metadata["label_span"])}), scores)


@dataclass(frozen=True)
class PredictionLog:
    """Files are named DATE_REVISION.parquet. A day has several revisions if it was predicted again differently."""

    directory: Path

    def _list_paths(self, date: str = "????-??-??") -> list[Path]:
        return sorted(self.directory.glob(f"{date}_????.parquet"))

    def has_prediction(self, date: str) -> bool:
        return bool(self._list_paths(date))

    def append_prediction(self, prediction: LoggedPrediction) -> Path:
        """Write the day's next revision, unless its latest has the same run and scores, and return its path."""
        metadata, scores = prediction.metadata, prediction.scores.astype(float)
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".lock"):
            paths = self._list_paths(metadata.date)
            if paths:
                latest = _read_prediction(paths[-1])
                if latest.metadata.run_id == metadata.run_id and latest.scores.to_dict() == scores.to_dict():
                    return paths[-1]
            revision = int(paths[-1].stem[-4:]) + 1 if paths else 1
            table = pa.table(
                {"instrument": list(scores.index), "score": scores.to_numpy()},
                metadata={_METADATA_KEY: json.dumps(asdict(metadata))},
            )
            pq.write_table(table, temporary_path := self.directory / ".partial")
            return temporary_path.replace(self.directory / f"{metadata.date}_{revision:04}.parquet")

    def read_predictions(self, end_date: str) -> list[LoggedPrediction]:
        """Return the last revision of each day up to `end_date`, oldest first."""
        paths = {path.name[:10]: path for path in self._list_paths()}
        return [_read_prediction(path) for date, path in paths.items() if date <= end_date]
