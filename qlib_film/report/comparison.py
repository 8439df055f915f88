"""The page on one run or many."""

from collections.abc import Iterator

import pandas as pd

from qlib_film.analysis import diagnostics
from qlib_film.analysis.run_result import RunResult, group_comparable_runs
from qlib_film.report import model_sections, portfolio_sections, signal_sections
from qlib_film.report.page import Section, Table, render_page
from qlib_film.report.published import load_published_results
from qlib_film.stats.inference import compute_mean_interval

_LEADERBOARD = {
    "Valid Rank IC": "Valid Rank IC",
    "IC": "IC",
    "ICIR": "ICIR",
    "Rank IC": "Rank IC",
    "Seed Rank IC Std": "Seed deviation",
    "Seeds": "Seeds",
    "Rank ICIR": "Rank ICIR",
    "Five-Day Rank IC": "5-day Rank IC",
    "Five-Day Rank ICIR": "5-day Rank ICIR",
    "Paper Long-Short Sharpe": "Paper L-S Sharpe",
    "Net Excess Return": "Net excess",
    "Net Excess IR": "Net IR",
    "Parameters": "Parameters",
}
_RATIO_COLUMNS = ("ICIR", "Rank ICIR", "5-day Rank ICIR", "Paper L-S Sharpe", "Net IR")
# Sections on a single run are limited to the first runs of a group, so that a large grid's page stays usable.
MAX_DETAILED_RUNS = 10


def _build_leaderboard(runs: list[RunResult]) -> Iterator[Section]:
    table = pd.DataFrame({run.name + " (refits)" * run.refits: run.row for run in runs}).T
    table = table.reindex(columns=list(_LEADERBOARD)).rename(columns=_LEADERBOARD).dropna(axis=1, how="all")
    table = table.astype(float).astype({name: "Int64" for name in ("Seeds", "Parameters") if name in table})
    note = (
        f"Sorted by validation Rank IC; the other columns are from {len(runs[0].daily):,} test days. "
        "Seed deviation is the standard deviation of single seeds' Rank IC. 5-day figures start at the next close. "
        "Paper L-S is the FiLM paper's long-short portfolio, which pays its costs in every period whatever it trades, "
        "and which A-share rules do not allow."
    )
    yield Section("Leaderboard", note, [Table(table, ["Net excess"], ratio_columns=_RATIO_COLUMNS)])
    if len(published := load_published_results(runs[0])):
        yield Section("Published figures", "Published by the papers on their own data, not measured here.", [published])


def _build_paired_tests(runs: list[RunResult]) -> Iterator[Section]:
    first, *others = runs
    series = {f"{run.name} against zero": run.daily["Rank IC"] for run in runs}
    series |= {f"{first.name} minus {run.name}": first.daily["Rank IC"] - run.daily["Rank IC"] for run in others}
    table = pd.DataFrame({name: compute_mean_interval(values) for name, values in series.items()}).T
    note = (
        "Mean test Rank IC with 95% intervals that allow for autocorrelation (Newey-West). "
        "A difference whose interval includes zero is not significant."
    )
    yield Section("Paired tests", note, [table])
    if others:
        scores = pd.concat({run.name: diagnostics.subsample_days(run.scores) for run in runs}, axis=1)
        correlations = scores.groupby(level="datetime").rank(pct=True).corr()
        yield Section("Correlation between models", "Of their ranks within each day.", [correlations])


def _build_chapter(runs: list[RunResult]) -> Iterator[Section]:
    """A single run's portfolio details follow its summary; those of several runs come last."""
    yield from portfolio_sections.build_summary_sections(runs)
    if len(runs) == 1:
        yield from portfolio_sections.build_detail_sections(runs[0])
    yield from _build_leaderboard(runs)
    yield from _build_paired_tests(runs)
    yield from signal_sections.build_signal_sections(runs)
    yield from model_sections.build_training_sections(runs)
    if len(runs) == 1:
        yield from model_sections.build_model_sections(runs[0])
        return
    for run in runs[:MAX_DETAILED_RUNS]:
        sections = [*portfolio_sections.build_detail_sections(run), *model_sections.build_model_sections(run)]
        for position, section in enumerate(sections):
            yield section._replace(title=f"{run.name}: {section.title}", listed=not position)
    if len(runs) > MAX_DETAILED_RUNS:
        note = f"Details are shown for the first {MAX_DETAILED_RUNS} runs. `qlib-film report RUN` shows any other's."
        yield Section("Other runs", note, [], listed=False)


def render_report(runs: list[RunResult], failures: list[str] | None = None) -> str:
    groups = group_comparable_runs(runs)
    chapters = {title: list(_build_chapter(group)) for title, group in groups.items()}
    lead = "These runs differ in pool, dates or label, so each group is ranked separately. " * (len(groups) > 1)
    lead += f"Failed, and left out: {', '.join(failures)}." if failures else ""
    return render_page(runs[0].name if len(runs) == 1 else f"Comparison of {len(runs)} runs", chapters, lead)
