"""Order lists as files: our own CSV, and the import formats of trading terminals.

The terminal formats follow their users' published code, and have not been tested on a terminal.
"""

from __future__ import annotations

import csv
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qlib_film.errors import make_unknown_name_error

if TYPE_CHECKING:
    import pandas as pd

# Myquant's OrderType_Limit.
_MYQUANT_LIMIT_ORDER = 1


def _escape_formula(text: str) -> str:
    """Prevent a spreadsheet from evaluating `text`."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _format_qmt_row(order: Any) -> list[Any]:
    return [order.instrument[2:], order.instrument[:2], order.shares, 1, 0 if order.side == "buy" else 1]


def _format_ptrade_row(order: Any) -> list[Any]:
    market = 1 if order.instrument.startswith("SH") else 2
    return [order.instrument[2:], order.name, order.shares, market, 1, "", 10 if order.side == "buy" else 20]


def _format_myquant_row(order: Any) -> list[Any]:
    symbol = f"{order.instrument[:2]}SE.{order.instrument[2:]}"
    side = 1 if order.side == "buy" else 2
    return [order.order_id, "", symbol, order.shares, _MYQUANT_LIMIT_ORDER, side, f"{order.price:.2f}", order.reason]


class _TerminalFormat(NamedTuple):
    encoding: str
    header: str
    format_row: Callable[[Any], list[Any]]


_TERMINAL_FORMATS = {
    "qmt": _TerminalFormat("gb18030", "代码,市场,数量,相对权重,方向", _format_qmt_row),
    "ptrade": _TerminalFormat(
        "gbk",
        "股票代码,股票名称,委托数量,证券市场,相对权重,绝对权重(导入后自动计算，可不填),委托方式",  # noqa: RUF001
        _format_ptrade_row,
    ),
    "myquant": _TerminalFormat(
        "utf-8", "sid,account_id,symbol,volume,order_type,order_business(order_biz),price,comment", _format_myquant_row
    ),
}
ORDER_FORMATS = ("csv", *_TERMINAL_FORMATS)


def write_orders(orders: pd.DataFrame, format_name: str, path: Path) -> None:
    """Write `OrderPlan.orders` to `path` in one of ORDER_FORMATS."""
    if format_name not in ORDER_FORMATS:
        raise make_unknown_name_error("order format", format_name, ORDER_FORMATS)
    orders = orders.assign(name=orders["name"].map(_escape_formula))
    if format_name == "csv":
        # Excel reads Chinese names correctly only with a byte order mark.
        orders.to_csv(path, index=False, encoding="utf-8" if "".join(orders["name"]).isascii() else "utf-8-sig")
        return
    encoding, header, format_row = _TERMINAL_FORMATS[format_name]
    order_ids = [f"{path.stem}_{number}" for number in range(1, len(orders) + 1)]
    rows = [format_row(order) for order in orders.assign(order_id=order_ids).itertuples()]
    with path.open("w", encoding=encoding, errors="replace", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
