import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from qlib.data import D

from qlib_film.analysis.run_result import RunResult, group_comparable_runs
from qlib_film.report.comparison import render_report
from qlib_film.report.page import Section, Table, make_figure, render_page
from qlib_film.report.published import load_published_results
from tests.memory_recorder import MemoryRecorder, split_sections

DAYS = pd.bdate_range("2020-12-01", periods=40)
INDEX = pd.MultiIndex.from_product([DAYS, list("abcdefghij")], names=["datetime", "instrument"])
LABELS = pd.DataFrame(np.random.default_rng(0).standard_normal(len(INDEX)), INDEX)


def make_run(name, valid_rank_ic=None, noise=1.0, backtest=None, labels=LABELS):
    """`backtest` is None, "legacy" or "current". Its daily excess alternates between 0 and 0.2%."""
    scores = LABELS + noise * np.random.default_rng(1).standard_normal(LABELS.shape)
    artifacts = {"pred.pkl": scores, "label.pkl": labels}
    if valid_rank_ic is not None:
        artifacts["ranking/facts.pkl"] = {"Valid Rank IC": valid_rank_ic}
    if backtest:
        columns = {"return": [0.002, 0.004] * 20, "cost": 0.001, "bench": 0.001, "turnover": 0.1}
        artifacts["portfolio_analysis/report_normal_1day.pkl"] = pd.DataFrame(columns, DAYS)
    if backtest == "current":
        columns = {"cash_share": 0.05, "holding_count": 7, "ordered_value": 10.0, "filled_value": 9.0}
        artifacts["portfolio_analysis/execution.pkl"] = pd.DataFrame(columns, DAYS)
    return RunResult(name, MemoryRecorder(artifacts))


def test_validation_alone_orders_the_runs():
    runs = [make_run("unknown", None, 0), make_run("test_best", 0.01, 0.1), make_run("valid_best", 0.02, 9)]
    runs.append(make_run("other_label", 0.5, labels=-LABELS))
    groups = [[run.name for run in group] for group in group_comparable_runs(runs).values()]
    assert groups == [["valid_best", "test_best", "unknown"], ["other_label"]]


def test_a_legacy_excess_return_is_marked_and_kept_out_of_the_ranking():
    old, new = make_run("old_run", 0.02, backtest="legacy"), make_run("new_run", 0.01, backtest="current")
    assert "Net Excess Return" not in old.row and old.row["Legacy Net Excess Return"] == pytest.approx(0.238)
    assert "Legacy Net Excess Return" not in new.row and new.row["Net Excess Return"] == pytest.approx(0.238)
    sections = split_sections(render_report([old, new]))
    assert list(sections)[:3] == ["Portfolio", "Portfolio (legacy excess return)", "Leaderboard"]
    assert "old_run" not in sections["Portfolio"] and "new_run" not in sections["Portfolio (legacy excess return)"]
    assert "<td>23.8%</td>" in sections["Portfolio"] and "<td>90.0%</td>" in sections["Portfolio"]
    assert sections["Leaderboard"].count("23.8%") == 1


def test_a_run_without_a_backtest_or_its_data_has_a_page():
    sections = split_sections(render_report([make_run("plain")]))
    assert next(iter(sections)) == "Leaderboard" and "is missing" in sections["Score exposures"]


def test_tables_format_percentages_and_escape_text():
    frame = pd.DataFrame(
        {"<b>": ["<i>"], "share": -0.1234, "ratio": 1.0, "count": 1, "ic": 1.0, "none": np.nan}, ["<p>"]
    )
    page = render_page("title", {"": [Section("", "", [Table(frame, ["share", "none"], ratio_columns=["ratio"])])]})
    body = page[page.index("<table") :]
    assert re.findall("<td[^>]*>(.*?)</td>", body) == ["&lt;i&gt;", "-12.3%", "1.00", "1", "1.0000", ""]
    assert "<b>" not in body and "<p>" not in body and body.count('<td class="text">') == 1


def test_text_in_a_plot_cannot_end_its_script_element():
    figure = make_figure("</script><b>", "").add_scatter(y=[1])
    assert "<b>" not in render_page("title", {"": [Section("", "", [figure])]}).split("<body>")[-1]


@pytest.mark.parametrize(("horizon", "is_shown"), [(20, True), (5, False)])
def test_published_figures_need_the_paper_s_label(reader, horizon, is_shown):
    codes = [f"SH6000{number:02}" for number in range(12)]
    labels = D.features(codes, [f"Ref($close, -{horizon}) / $close - 1"], "2020-03-02", "2020-03-03").swaplevel()
    task = {"dataset": {"kwargs": {"handler": {"class": "AnyHandler", "kwargs": {"instruments": "csi_all"}}}}}
    run = RunResult("run", MemoryRecorder({"pred.pkl": labels, "label.pkl": labels, "task": task}), reader.root)
    assert ("FiLM-TCN (published)" in load_published_results(run).index) == is_shown


def test_runs_of_the_release_are_marked_and_need_no_torch(release_project):
    script = """
import sys
import qlib_film.evaluation
assert "plotly" not in sys.modules
from qlib_film.experiments.run_store import report
report(["fusion"], "report.html")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    sections = split_sections((release_project / "report.html").read_text(encoding="utf-8"))
    assert next(iter(sections)) == "Portfolio (legacy excess return)" and "Net excess" not in sections["Leaderboard"]
    assert "Turnover" in sections["Score exposures"] and "paper's costs" in sections["Quantile returns"]
    assert {"Training", "Gamma and beta by quintile"} <= sections.keys()
