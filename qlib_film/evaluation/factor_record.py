"""The Qlib record of a factor model's risks, exposures, factor returns and regime."""

from typing import Any

from qlib.workflow import record_temp
from qlib.workflow.recorder import Recorder


class FactorRecord(record_temp.RecordTemp):
    """Saves the tables of `FactorModel.explain` on the test segment. Saves nothing for other models."""

    artifact_path = "factors"

    def __init__(self, recorder: Recorder, model: Any = None, dataset: Any = None) -> None:
        super().__init__(recorder)
        self.model, self.dataset = model, dataset

    def generate(self, **kwargs: Any) -> None:
        if not hasattr(self.model, "explain"):
            return
        from qlib_film.models.factor import FactorModel  # Imports torch, which other models' runs do not need.

        if isinstance(self.model, FactorModel):
            self.save(**{f"{name}.pkl": table for name, table in self.model.explain(self.dataset).items()})
