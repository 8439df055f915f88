"""A day's ranking from a recorded model, and the orders for the next trading day."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qlib_film.console import log_info
from qlib_film.defaults import RECORDER_URI
from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.experiments.run_store import LoadedRun, RunStore
from qlib_film.market.reader import QlibDataReader
from qlib_film.portfolio.order_files import ORDER_FORMATS
from qlib_film.production import data_checks
from qlib_film.production.account import OrderList, plan_account_orders, read_account
from qlib_film.production.prediction_log import LoggedPrediction, PredictionMetadata
from qlib_film.production.runs import get_data_directory, get_prediction_log, select_run
from qlib_film.production.scoring import check_day, describe_model_inputs, score_day
from qlib_film.tracking.identity import RunIdentity

_DISPLAYED_ROW_COUNT = 20


@dataclass(frozen=True)
class Prediction:
    """`ranking` has the columns rank, instrument and score. `paths` lists the files that were written."""

    identity: RunIdentity
    date: pd.Timestamp
    ranking: pd.DataFrame
    order_list: OrderList | None
    paths: list[Path]

    def __str__(self) -> str:
        lines = [
            str(self.identity),
            f"{len(self.ranking):,} stocks ranked at the close of {self.date:%F}",
            self.ranking.head(_DISPLAYED_ROW_COUNT).to_string(index=False),
        ]
        if self.order_list:
            lines.append(self.order_list.format_summary(_DISPLAYED_ROW_COUNT))
        return "\n".join(lines)


def _check_data_age(reader: QlibDataReader, is_for_trading: bool) -> None:
    """Research on historical data gets a notice; orders that are meant to be sent are refused."""
    if not (problem := data_checks.describe_stale_data(reader)):
        return
    if is_for_trading:
        raise InputError(f"{problem} Update the data, or pass --date {reader.days[-1]} for that day's orders.")
    log_info(f"{problem} The results are historical.")


def _rank_stocks(run: LoadedRun, scores: pd.Series, day: int) -> pd.Series:
    """Return the scores of the stocks that traded, best first. Qlib's handlers score suspended stocks too."""
    scores = scores.droplevel("datetime").sort_index().sort_values(ascending=False, kind="stable")
    scores = scores[np.isfinite(run.reader.read_many(list(scores.index), "close", day, day + 1)[:, 0])]
    if scores.empty:
        raise InputError(f"No stock of the run's pool has a score on {run.reader.days[day]} in {run.reader.root}.")
    return scores


def predict(
    run: str | None = None,
    *,
    date: Any = None,
    holdings: Path | str | None = None,
    cash: float | None = None,
    topk: int | None = None,
    rebalance: bool = False,
    formats: Sequence[str] = (),
    allow_incomplete: bool = False,
    output_directory: Path | str | None = None,
    data: Path | str | None = None,
    recorder: str = RECORDER_URI,
) -> Prediction:
    """Rank the pool at the close of `date`. With `holdings` or `cash`, also plan the next trading day's orders.

    The parameters are the options of `qlib-film predict`. Without `output_directory`, no ranking, order or state file
    is read or written. A live model's scores for the latest day are always appended to the prediction log.
    """
    needs_orders = holdings is not None or cash is not None
    if cash is not None and not 0 <= cash < math.inf:
        raise InputError(f"--cash is {cash}; expected a finite amount of yuan, at least 0.")
    for name in set(formats) - set(ORDER_FORMATS):
        raise make_unknown_name_error("order format", name, ORDER_FORMATS)
    if (formats or rebalance) and not needs_orders:
        raise InputError("--format and --rebalance apply to orders. Add --holdings or --cash.")
    account = read_account(holdings, cash or 0.0) if needs_orders else None
    directory = None if output_directory is None else Path(output_directory).expanduser()

    store = RunStore(recorder)
    result, promotion = select_run(store, run)
    loaded = store.load_run(result, get_data_directory(result, data))
    reader, day = loaded.reader, data_checks.find_trading_day(loaded.reader, date)
    inputs = describe_model_inputs(loaded, day)
    if promotion:
        log_info(f"Using version {promotion.version} of the live model {promotion.model_name!r}")
    if date is None:
        _check_data_age(reader, needs_orders and bool(promotion or set(formats) - {"csv"}))
    if day < inputs.last_fitted_day:
        log_info(f"The model was fitted on data up to {reader.days[inputs.last_fitted_day]}: this is no forecast.")
    statistics = check_day(loaded, inputs, day, allow_incomplete)
    scores = score_day(loaded, day)
    ranked = _rank_stocks(loaded, scores, day)
    ranking = pd.DataFrame({"rank": range(1, len(ranked) + 1), "instrument": ranked.index, "score": ranked.to_numpy()})
    order_list = None
    if account:
        owner = promotion.model_name if promotion else loaded.identity.run_id
        order_list = plan_account_orders(loaded, inputs, scores, day, account, directory, owner, rebalance, topk)
    reader.require_unchanged(allow_append=True)

    date_text, paths = str(reader.days[day]), []
    if promotion and day == len(reader.days) - 1:
        metadata = PredictionMetadata(
            date=date_text,
            run_id=promotion.run_id,
            version=promotion.version,
            last_fitted_date=str(reader.days[inputs.last_fitted_day]),
            label_span=inputs.label_span,
            sampling=inputs.sampling,
            inputs=statistics.to_dict("index"),
        )
        get_prediction_log(store, promotion.model_name).append_prediction(LoggedPrediction(metadata, ranked))
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
        paths.append(directory / f"ranking_{date_text}.csv")
        ranking.to_csv(paths[0], index=False)
        paths += order_list.write_files(directory, formats) if order_list else []
    return Prediction(loaded.identity, pd.Timestamp(date_text), ranking, order_list, paths)
