"""Qlib's portfolio record, on the A-share exchange and against a total-return benchmark."""

from typing import Any

import pandas as pd
from qlib.contrib.evaluate import indicator_analysis, risk_analysis
from qlib.workflow import record_temp
from qlib.workflow.recorder import Recorder

from qlib_film.backtest.config import PortfolioConfig, replace_signal_source
from qlib_film.backtest.result import BACKTEST_KIND, BACKTEST_TAG, BacktestResult
from qlib_film.backtest.runner import run_backtest
from qlib_film.console import log_info
from qlib_film.errors import format_names
from qlib_film.market.reader import QlibDataReader
from qlib_film.portfolio.schedule import check_sampling
from qlib_film.qlib_adapter import get_active_reader, resolve_config
from qlib_film.tracking.artifacts import log_metrics, save_text
from qlib_film.tracking.validation import check_benchmark


def _apply_test_segment(config: dict[str, Any], test_segment: Any) -> dict[str, Any]:
    """Return `config` with the backtest's dates defaulting to the test segment's."""
    backtest = dict(config.get("backtest", {}))
    for name, date in zip(("start_time", "end_time"), test_segment or (None, None), strict=True):
        backtest[name] = backtest.get(name) or date
    return config | {"backtest": backtest}


def _parse_config(config: dict[str, Any], reader: QlibDataReader) -> PortfolioConfig:
    portfolio = PortfolioConfig.parse(config)
    check_benchmark(portfolio.backtest.benchmark)
    portfolio.backtest.find_trading_days(reader)
    if hasattr(portfolio.strategy_options, "check_data"):
        portfolio.strategy_options.check_data(reader, portfolio.backtest.benchmark)
    return portfolio


def _find_sampling(dataset: Any) -> Any:
    """Return the `sampling` of a dataset or its config. Qlib's own handlers score every day."""
    handler = dataset["kwargs"].get("handler") if isinstance(dataset, dict) else getattr(dataset, "handler", None)
    if not isinstance(handler, dict):
        return getattr(getattr(handler, "options", None), "sampling", 1)
    handler_type, arguments = resolve_config(handler)
    if not hasattr(handler_type, "options_type"):
        return 1
    given = {name: value for name, value in arguments.items() if name == "sampling"}
    return handler_type.options_type.parse(handler_type.__name__, given).sampling


def _log_summary(result: BacktestResult, portfolio: PortfolioConfig, net_excess: pd.Series) -> None:
    dates, execution = result.report.index, result.execution
    log_info(
        f"Backtest from {dates[0]:%F} to {dates[-1]:%F} with CNY {portfolio.backtest.account:,.0f}, dealing at the "
        f"{portfolio.exchange.deal_price}, against {result.benchmark['code']} with dividends\n"
        f"  Net excess return {net_excess['annualized_return']:.1%} a year, information ratio "
        f"{net_excess['information_ratio']:.2f}, maximum drawdown of the excess {net_excess['max_drawdown']:.1%}\n"
        f"  Fill rate {result.fill_rate:.1%}, mean cash {execution['cash_share'].mean():.1%} of the account"
    )
    if suspended_codes := result.list_suspended_holdings():
        log_info(f"  Without a bar on the last day, and valued at their last close: {format_names(suspended_codes)}")
    if len(relaxations := result.strategy_artifacts.get("relaxations", pd.DataFrame())):
        counts = relaxations.groupby("limit")["datetime"].nunique()
        log_info("  Rebalances with a relaxed limit: " + ", ".join(f"{name} {count}" for name, count in counts.items()))


class PortAnaRecord(record_temp.PortAnaRecord):
    """Takes Qlib's `config` of `strategy` and `backtest`; docs/backtest.md lists the artifacts."""

    def __init__(self, recorder: Recorder, config: dict[str, Any], model: Any = None, dataset: Any = None) -> None:
        self.reader = get_active_reader()
        self.config = _apply_test_segment(replace_signal_source(config), dataset.segments["test"] if dataset else None)
        self.portfolio = _parse_config(self.config, self.reader)
        super().__init__(recorder, self.config)

    @classmethod
    def preflight(cls, task: dict[str, Any], config: dict[str, Any]) -> None:
        dataset = task["dataset"]
        segments = dataset["kwargs"]["segments"] if isinstance(dataset, dict) else dataset.segments
        portfolio = _parse_config(_apply_test_segment(config, segments.get("test")), get_active_reader())
        if portfolio.frequency != "signal":
            check_sampling(portfolio.frequency, _find_sampling(dataset))

    def _generate(self, **kwargs: Any) -> dict[str, Any]:
        result = run_backtest(self.load("pred.pkl"), self.config, self.reader)
        gross_excess = result.report["return"] - result.report["bench"]
        returns = {"without_cost": gross_excess, "with_cost": gross_excess - result.report["cost"]}
        analysis = pd.concat({f"excess_return_{name}": risk_analysis(values) for name, values in returns.items()})
        indicators = result.indicator.generate_trade_indicators_dataframe()
        indicator_summary = indicator_analysis(indicators)
        metrics = {".".join(key): value for key, value in analysis["risk"].items()} | dict(indicator_summary["value"])
        metrics |= {"fill_rate": result.fill_rate, "cash_share": result.execution["cash_share"].mean()}
        log_metrics(self.recorder, metrics, "1day.")
        _log_summary(result, self.portfolio, analysis["risk"]["excess_return_with_cost"])
        for name, table, float_format in [("trades", result.trades, "%.4f"), ("orders", result.orders, "%.6f")]:
            text = table.to_csv(index=False, float_format=float_format)
            save_text(self.recorder, f"{name}.csv", text, self.artifact_path)
        self.recorder.set_tags(**{BACKTEST_TAG: BACKTEST_KIND})
        artifacts = {
            "report_normal_1day": result.report,
            "positions_normal_1day": result.positions,
            "indicators_normal_1day": indicators,
            "indicators_normal_1day_obj": result.indicator,
            "port_analysis_1day": analysis,
            "indicator_analysis_1day": indicator_summary,
            "weights": result.weights,
            "execution": result.execution,
            "benchmark": result.benchmark,
            "config": self.config,
        }
        return {f"{name}.pkl": artifact for name, artifact in (artifacts | result.strategy_artifacts).items()}
