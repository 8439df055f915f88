import numpy as np
import pandas as pd
import pytest
from qlib.contrib.evaluate import risk_analysis

from qlib_film.analysis import portfolio

DAYS = pd.DatetimeIndex(["2020-12-30", "2020-12-31", "2021-01-04"])
REPORT = pd.DataFrame(
    {"return": [-0.09, 0.1, 0.02], "cost": [0.01, 0, 0], "bench": [0, -0.1, 0.01], "turnover": [1, 0, 0.2]}, DAYS
)
EXECUTION = pd.DataFrame(
    {"cash_share": [0.3, 0.1, 0.2], "holding_count": 5, "ordered_value": [100, 0, 20], "filled_value": [70, 0, 20]},
    DAYS,
)


def test_annual_figures_equal_those_of_qlib():
    days = pd.date_range("2020-01-01", periods=300)
    report = pd.DataFrame(np.random.default_rng(0).normal(0.001, 0.01, (300, 4)), days, REPORT.columns)
    expected = risk_analysis(report["return"] - report["cost"] - report["bench"], freq="day")["risk"]
    summary = portfolio.summarise_portfolio(report)
    assert summary["Excess"] == pytest.approx(expected["annualized_return"])
    assert summary["Excess drawdown"] == pytest.approx(expected["max_drawdown"])
    assert summary["IR"] == pytest.approx(expected["information_ratio"])
    assert summary["Return"] - summary["Benchmark return"] == pytest.approx(summary["Excess"])


def test_years_of_a_worked_example():
    years = portfolio.summarise_by_year(REPORT, EXECUTION).rename(index=str)
    expected = {"Return": -0.01, "Benchmark return": -0.1, "Excess": 0.09, "Max drawdown": -0.1, "Costs": 0.01}
    expected |= {"Turnover": 0.5, "Fill rate": 0.7, "Cash": 0.2, "Days": 2}
    assert years.loc["2020", list(expected)].to_dict() == pytest.approx(expected)
    assert years.loc["2021", ["Excess", "Fill rate"]].to_list() == pytest.approx([0.01, 1])


def test_excess_falls_by_the_added_costs():
    table = portfolio.compute_cost_sensitivity(REPORT)
    assert table.loc[1].to_dict() == pytest.approx(portfolio.summarise_portfolio(REPORT))
    assert table.loc[0, "Excess"] - table.loc[2, "Excess"] == pytest.approx(2 * 0.01 / 3 * 238)
