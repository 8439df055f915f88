"""An account's holdings, and its orders for the next trading day as files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from qlib_film.backtest.live import OrderPlan, find_signal_day, plan_next_orders
from qlib_film.console import log_info
from qlib_film.data.holdings import Holdings, read_holdings
from qlib_film.errors import InputError, format_names
from qlib_film.experiments.run_store import LoadedRun
from qlib_film.market.calendar import get_day_range
from qlib_film.market.reader import QlibDataReader
from qlib_film.portfolio.order_files import ORDER_FORMATS, write_orders
from qlib_film.portfolio.orders import PlanState
from qlib_film.portfolio.schedule import Sampling
from qlib_film.production.data_checks import get_next_trading_date
from qlib_film.production.portfolio_config import get_portfolio_config
from qlib_film.production.scoring import ModelInputs, score_day

MAX_STATE_AGE = 3
"""Unfilled orders do not carry over from a plan that is more trading days old."""


@dataclass(frozen=True)
class Account:
    holdings: Holdings
    cash: float


def read_account(holdings_path: Path | str | None, cash: float) -> Account:
    holdings = Holdings({}, {}, []) if holdings_path is None else read_holdings(Path(holdings_path).expanduser())
    if holdings.ignored:
        log_info(f"Ignored in {holdings_path}, as they are not A shares: {format_names(holdings.ignored)}")
    return Account(holdings, cash)


@dataclass(frozen=True)
class OrderList:
    """The plan made at the close of `date` for `trade_date`. `owner` is the live model's name, or else the run id."""

    plan: OrderPlan
    date: pd.Timestamp
    trade_date: pd.Timestamp
    owner: str

    def format_summary(self, max_rows: int) -> str:
        orders, next_date = self.plan.orders, self.plan.next_rebalance_date
        if orders.empty:
            lines = [f"No orders for {self.trade_date:%F}."]
        else:
            lines = [f"{len(orders):,} orders for {self.trade_date:%F}, priced at the close of {self.date:%F}"]
            lines.append(orders.to_string(index=False, max_rows=max_rows, na_rep=""))
        rebalances, relaxations = (
            self.plan.strategy_artifacts.get(name, pd.DataFrame()) for name in ("rebalances", "relaxations")
        )
        if len(rebalances):
            lines.append(f"Forecast tracking error: {rebalances['forecast_tracking_error'].iloc[-1]:.1%} a year")
        if len(relaxations):
            table = relaxations.drop(columns="datetime").to_string(index=False, max_rows=max_rows)
            lines.append(f"Limits that could not be met:\n{table}")
        if not self.plan.is_rebalance:
            schedule = f"The next rebalance is on {next_date:%F}" if next_date else "No rebalance is due"
            lines.append(f"{schedule}. Pass --rebalance to rebalance now.")
        return "\n".join(lines)

    def write_files(self, directory: Path, formats: Sequence[str]) -> list[Path]:
        """Write the orders in each format, and the state that carries unfilled orders over to the next day."""
        stem = f"orders_{self.date:%F}"
        paths = {name: directory / f"{stem}_{name}.csv" for name in ORDER_FORMATS} | {"csv": directory / f"{stem}.csv"}
        # A file from an earlier call for this date must not keep superseded orders.
        paths = {name: path for name, path in paths.items() if name in (*formats, "csv") or path.exists()}
        for name, path in paths.items():
            write_orders(self.plan.orders, name, path)
        state = {"owner": self.owner, "plan": self.plan.state.model_dump(mode="json")}
        (directory / f"state_{self.date:%F}.json").write_text(json.dumps(state), encoding="utf-8")
        return sorted(paths.values())


def _read_previous_state(directory: Path, date: str, owner: str) -> PlanState | None:
    """Return the latest state in `directory` from before `date`, if `owner` wrote it."""
    paths = [path for path in sorted(directory.glob("state_????-??-??.json")) if path.stem < f"state_{date}"]
    if not paths:
        return None
    try:
        state = json.loads(paths[-1].read_text(encoding="utf-8"))
        return PlanState.model_validate(state["plan"]) if state["owner"] == owner else None
    except (ValueError, KeyError):
        raise InputError(f"{paths[-1]} is damaged. Delete it; unfilled orders then wait for a rebalance.") from None


def _compute_sellable_shares(holdings: Holdings, state: PlanState | None) -> dict[str, int]:
    """An evening's export does not list that day's purchases as sellable, but they are on the next day."""
    sellable = dict(holdings.sellable)
    for code, order in state.open_orders.items() if state else ():
        if code in sellable and order.change > 0:
            bought = min(max(holdings.shares[code] - order.held, 0), order.change)
            sellable[code] = min(sellable[code] + bought, holdings.shares[code])
    return sellable


def _is_unfilled_rebalance(holdings: Holdings, state: PlanState) -> bool:
    if state.cash_share is None or not state.open_orders:
        return False
    return all(holdings.shares.get(code, 0) == order.held for code, order in state.open_orders.items())


def _needs_late_rebalance(
    config: dict[str, Any], reader: QlibDataReader, sampling: Sampling, state: PlanState, day: int
) -> bool:
    """Return whether the previous close proved to be a rebalance day only now. Report other missed rebalances.

    Without the exchange's calendar, a week or month that ends before a holiday is not recognised on its last day.
    """
    state_day = get_day_range(reader.days, state.date, None).start
    for earlier_day in reversed(range(state_day + (state.cash_share is not None), day)):
        if find_signal_day(config, reader, earlier_day, sampling=sampling) is not None:
            is_late = earlier_day == state_day == day - 1
            remedy = "Rebalancing now." if is_late else "Pass --rebalance to catch up."
            log_info(f"No rebalance was planned at the close of {reader.days[earlier_day]}, when one was due. {remedy}")
            return is_late
    return False


def plan_account_orders(
    run: LoadedRun,
    inputs: ModelInputs,
    scores: pd.Series,
    day: int,
    account: Account,
    directory: Path | None,
    owner: str,
    force_rebalance: bool,
    topk: int | None,
) -> OrderList:
    """Plan the orders of the run's own strategy. `scores` are those of `day`.

    An account without holdings is invested at once.
    """
    reader, config, holdings = run.reader, get_portfolio_config(run.result.task), account.holdings
    state = _read_previous_state(directory, str(reader.days[day]), owner) if directory else None
    if state and day - get_day_range(reader.days, state.date, None).start > MAX_STATE_AGE:
        state = state.model_copy(update={"open_orders": {}})
    if state and _is_unfilled_rebalance(holdings, state):
        log_info(f"The holdings show no fill of the orders planned on {state.date}. Check that they are current.")
    signal_day = find_signal_day(config, reader, day, sampling=inputs.sampling)
    force_rebalance = force_rebalance or (signal_day is None and not holdings.shares)
    if state and signal_day is None and not force_rebalance:
        force_rebalance = _needs_late_rebalance(config, reader, inputs.sampling, state, day)
    if signal_day is not None and signal_day != day and not force_rebalance:
        scores = pd.concat([score_day(run, signal_day), scores])
    plan = plan_next_orders(
        config,
        scores,
        holdings.shares,
        account.cash,
        reader,
        day,
        sellable=_compute_sellable_shares(holdings, state),
        state=state,
        topk=topk,
        sampling=inputs.sampling,
        force_rebalance=force_rebalance,
    )
    return OrderList(plan, pd.Timestamp(reader.days[day]), get_next_trading_date(reader, day), owner)
