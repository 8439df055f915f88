"""The Qlib record that analyses a run's backtest and saves its HTML report."""

from typing import Any

from pydantic import Field, PositiveFloat
from qlib.workflow import record_temp
from qlib.workflow.recorder import Recorder

from qlib_film.console import log_info
from qlib_film.errors import InputError
from qlib_film.options import Options
from qlib_film.qlib_adapter import get_active_reader
from qlib_film.tracking.artifacts import save_text


class ReportOptions(Options):
    attribution: bool = True
    accounts: list[PositiveFloat] | None = Field(None, max_length=20)


class ReportRecord(record_temp.RecordTemp):
    """Saves report.html on the artifacts so far, so it goes last. docs/reports.md lists the options."""

    def __init__(self, recorder: Recorder, model: Any = None, dataset: Any = None, **options: Any) -> None:
        super().__init__(recorder)
        self.options = ReportOptions.parse(type(self).__name__, options)

    @classmethod
    def preflight(cls, task: dict[str, Any], **options: Any) -> None:
        ReportOptions.parse(cls.__name__, options)

    def generate(self, **kwargs: Any) -> None:
        # Imported here, so that importing a record loads neither Plotly nor the risk model.
        from qlib_film.analysis import backtests
        from qlib_film.analysis.run_result import RunResult
        from qlib_film.report.comparison import render_report

        reader = get_active_reader()
        run = RunResult(
            self.recorder.client.get_experiment(self.recorder.experiment_id).name, self.recorder, reader.root
        )
        analyses = {"account_sizes": lambda: backtests.compare_account_sizes(run, reader, self.options.accounts)}
        if self.options.attribution:
            analyses["attribution"] = lambda: backtests.attribute_run(run, reader)
        for name, analyse in analyses.items() if run.execution is not None else ():
            try:
                result = analyse()
            except InputError as error:
                log_info(f"The report has no {name.replace('_', ' ')}: {error}")
                continue
            if result is not None:
                self.recorder.save_objects(artifact_path="portfolio_analysis", **{f"{name}.pkl": result})
        save_text(self.recorder, "report.html", render_report([run]))
        log_info(f"Report: {self.recorder.artifact_uri}/report.html")
