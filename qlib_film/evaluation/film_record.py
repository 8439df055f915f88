"""The FiLM paper's analyses, as a record with plots."""

from typing import Any

from pydantic import Field
from qlib.workflow import record_temp
from qlib.workflow.recorder import Recorder

from qlib_film.analysis.importance import list_members
from qlib_film.options import Options
from qlib_film.stats.sampling import select_spaced_days
from qlib_film.tracking.artifacts import log_metrics, save_text

# More days than this add time and memory, but little precision.
MAX_DAYS = 120


def find_fusion_ranker(model: Any) -> Any:
    """Return `model`, or a Blend's first member, whose `fusion` option uses a context; else None."""
    fusions = ((part, getattr(getattr(part, "options", None), "fusion", "none")) for part in list_members(model))
    return next((part for part, fusion in fusions if fusion != "none"), None)


class FilmRecordOptions(Options):
    repeats: int = Field(3, ge=1, le=20)


class FilmRecord(record_temp.RecordTemp):
    """Saves gamma, beta and each fundamental's importance on the test segment, if the model has a fusion ranker."""

    artifact_path = "film"

    def __init__(self, recorder: Recorder, model: Any = None, dataset: Any = None, **options: Any) -> None:
        super().__init__(recorder)
        self.model, self.dataset, self.options = model, dataset, FilmRecordOptions.parse(type(self).__name__, options)

    @classmethod
    def preflight(cls, task: dict[str, Any], **options: Any) -> None:
        FilmRecordOptions.parse(cls.__name__, options)

    def generate(self, **kwargs: Any) -> None:
        if (model := find_fusion_ranker(self.model)) is None:
            return
        # Imported here, so that other models' runs load neither torch nor Plotly.
        from qlib_film.analysis import conditioning
        from qlib_film.report.model_sections import build_film_sections
        from qlib_film.report.page import render_page

        samples, index = model.load_samples(self.dataset, "test")
        selected = select_spaced_days(index, MAX_DAYS)
        samples, index = samples.select_rows(selected), index[selected]
        tables = {}
        if samples.labels.isfinite().any():
            tables["importance"] = conditioning.compute_importance(model, samples, self.options.repeats)
        if model.options.fusion == "film":
            tables["modulation"] = conditioning.compute_modulation(model, samples, index)
            log_metrics(self.recorder, tables["modulation"].iloc[0].to_dict(), "film.")
        self.save(**{f"{name}.pkl": table for name, table in tables.items()})
        page = render_page("The effect of the fundamentals", {"Test segment": build_film_sections(**tables)})
        save_text(self.recorder, "analysis.html", page, self.artifact_path)
