import shutil

import numpy as np
import pandas as pd
import pytest

from qlib_film.analysis.portfolio import compute_excess_returns, summarise_portfolio
from qlib_film.backtest.runner import run_backtest
from qlib_film.errors import InputError
from qlib_film.evaluation import PortAnaRecord, ReportRecord
from tests.helpers import activate_directory, make_film_dataset
from tests.memory_recorder import MemoryRecorder, split_sections

STRATEGY = {
    "class": "TopRankStrategy",
    "module_path": "qlib_film.evaluation",
    "kwargs": {"signal": "<PRED>", "topk": 8},
}


def make_config(**backtest):
    return {"strategy": STRATEGY, "backtest": {"benchmark": "CSI_ALL_EW", "account": 1e7} | backtest}


def record_report(config, start="2019-10-01", **options):
    dataset = make_film_dataset({"test": (start, "2019-12-31")}, window=1, features=["turn20"], fundamentals=[])
    frame = dataset.prepare("test")
    recorder = MemoryRecorder({"pred.pkl": -frame[["turn20"]], "label.pkl": frame[["label"]]})
    PortAnaRecord(recorder, config, dataset=dataset).generate()
    ReportRecord(recorder, **options).generate()
    return recorder.artifacts, split_sections(recorder.artifacts["report.html"])


def test_the_page_leads_with_the_portfolio_and_its_attribution_sums_to_the_excess(reader):
    artifacts, sections = record_report(make_config(), accounts=[2e4])
    assert list(sections)[:8] == [
        *("Portfolio", "By year and month", "Trading", "Attribution", "Exposures"),
        *("Predicted and realised risk", "Account size and costs", "Leaderboard"),
    ]
    excess = compute_excess_returns(artifacts["portfolio_analysis/report_normal_1day.pkl"])
    assert f"<td>{238 * excess.mean():.1%}</td>" in sections["Portfolio"]
    assert sections["Attribution"].split("</table>")[0].rsplit("<td>")[-1].startswith(f"{238 * excess.mean():.1%}")
    assert "Industry weight" in sections["Exposures"] and "CNY 20,000" in sections["Account size and costs"]

    sizes = artifacts["portfolio_analysis/account_sizes.pkl"]
    small = run_backtest(artifacts["pred.pkl"], make_config(account=2e4, end_time="2019-12-31"), reader)
    assert sizes.loc[2e4].to_dict() == pytest.approx(summarise_portfolio(small.report, small.execution))
    assert sizes.loc[1e7, "Excess"] == pytest.approx(238 * excess.mean()) != sizes.loc[2e4, "Excess"]


@pytest.mark.parametrize(("start", "expected_accounts"), [("2019-10-01", []), ("2018-11-01", [1e6, 1e7, 1e8])])
def test_other_account_sizes_are_the_default_for_a_year_or_more(reader, start, expected_accounts):
    artifacts, sections = record_report(make_config(), start, attribution=False)
    assert list(artifacts.get("portfolio_analysis/account_sizes.pkl", pd.DataFrame()).index) == expected_accounts
    assert "Left out" in sections["Attribution"] and "2 x costs" in sections["Account size and costs"]


def test_data_without_industries_or_index_members_still_has_a_page(market_directory, tmp_path, capsys):
    ignore = shutil.ignore_patterns("industry.day.bin", "csi300.*")
    activate_directory(shutil.copytree(market_directory, tmp_path / "qlib", ignore=ignore))
    artifacts, sections = record_report(make_config())
    assert np.allclose(artifacts["portfolio_analysis/attribution.pkl"]["contributions"]["industries"], 0)
    assert "Industry" not in sections["Exposures"] + sections["Score exposures"]
    _, sections = record_report(make_config(benchmark="SH000300"))
    assert "Left out" in sections["Attribution"] and "members of benchmark SH000300" in capsys.readouterr().err


def test_options_are_checked_before_training():
    with pytest.raises(InputError, match="accounts"):
        ReportRecord.preflight({}, accounts=[-1])
