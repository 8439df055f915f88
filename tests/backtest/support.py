"""Configs, scores and user-defined strategies for the backtest tests."""

import numpy as np
import pandas as pd
import polars as pl
from qlib.contrib.strategy import WeightStrategyBase

from qlib_film.backtest.live import plan_next_orders
from qlib_film.market.indexing import build_membership_mask
from qlib_film.portfolio.orders import PlanState

TOP_RANK = "qlib_film.evaluation.TopRankStrategy"
TOPK_DROPOUT = "qlib.contrib.strategy.TopkDropoutStrategy"
SCORE_WEIGHTS = "tests.backtest.support.ScoreWeightStrategy"


class ScoreWeightStrategy(WeightStrategyBase):
    def generate_target_weight_position(self, score, current, trade_start_time, trade_end_time):
        return (score["score"] / score["score"].sum()).to_dict()


def make_config(strategy_class=TOP_RANK, strategy=None, **backtest):
    module_path, _, name = strategy_class.rpartition(".")
    return {
        "strategy": {"class": name, "module_path": module_path, "kwargs": {"signal": "<PRED>", **(strategy or {})}},
        "backtest": {"benchmark": "CSI_ALL_EW"} | backtest,
    }


def make_scores(rankings):
    """`rankings` maps a date to its codes, best first and separated by spaces."""
    rows = {
        (pd.Timestamp(date), code): 1 / rank
        for date, codes in rankings.items()
        for rank, code in enumerate(codes.split(), 1)
    }
    return pd.Series(rows, dtype=float).rename_axis(["datetime", "instrument"])


def make_random_scores(reader, days, pool="csi_all", seed=0):
    """Positive scores for the members that trade on each of `days`. They do not depend on later data."""
    members = reader.read_pool(pool)
    codes, scores = sorted(members), {}
    for day in days:
        is_scored = build_membership_mask(members, codes, day, day + 1)[:, 0]
        is_scored &= np.isfinite(reader.read_many(codes, "close", day, day + 1)[:, 0])
        values = np.random.default_rng([seed, day]).random(is_scored.sum())
        scores[pd.Timestamp(reader.days[day])] = pd.Series(values, np.array(codes)[is_scored].tolist())
    return pd.concat(scores, names=["datetime", "instrument"])


def find_day(reader, date):
    return int(np.searchsorted(reader.days, np.datetime64(date)))


def list_rows(table, *columns):
    return table[list(columns)].round(dict.fromkeys({"price", "value", "cost"} & {*columns}, 4)).to_numpy().tolist()


def make_security_list(delisting_dates):
    """BaoStock's security list. An empty date means that the stock is listed."""
    rows = [(code, "测试股份", "2000-01-04", date, 1, int(not date)) for code, date in delisting_dates.items()]
    return pl.DataFrame(rows, ["code", "code_name", "ipoDate", "outDate", "type", "status"], orient="row")


def replay_backtest(result, config, scores, reader, sampling):
    """Return the orders of `plan_next_orders` on each day's holdings and cash, and the backtest's own."""
    holdings, cash, state, replayed = {}, config["backtest"]["account"], None, {}
    for date in result.report.index:
        day = find_day(reader, date.date()) - 1
        plan = plan_next_orders(config, scores, holdings, cash, reader, day, sampling=sampling, state=state)
        replayed[date], state = plan.orders, PlanState.model_validate_json(plan.state.model_dump_json())
        holdings, cash = result.get_holdings(date)
    orders = pd.concat(replayed, names=["date"]).reset_index(level="date")
    keys = ["date", "instrument", "side", "reason"]
    return [table.groupby(keys, sort=False, as_index=False)["shares"].sum() for table in (orders, result.orders)]
