"""Column names and units of BaoStock, Tushare, AkShare, Eastmoney, NetEase, TDX, Yahoo, CSIndex and brokers."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from qlib_film.data.tables import COLUMN_NAMES
from qlib_film.errors import InputError

# Spellings without case or punctuation. Of two columns with one meaning, the earlier spelling is read.
_CODE = "tscode code stockcode 证券代码 股票代码 代码 symbol instrument ticker seccode securitycode orderbookid stock"
_NAME = "codename name 证券名称 股票名称 名称 证券简称 股票简称 stockname"
_MARKET_SPELLINGS = {
    "code": f"concode constituentcode 成分券代码 成份券代码 {_CODE}",
    "name": _NAME,
    "date": "tradedate date 交易日期 日期 交易日 tradingdate datetime 时间 time day",
    "open": "open 开盘 开盘价 今开 openprice",
    "high": "high 最高 最高价 highprice",
    "low": "low 最低 最低价 lowprice",
    "close": "close 收盘 收盘价 closeprice 最新价",
    "preclose": "preclose prevclose previousclose lastclose 前收盘 前收盘价 前收 昨收 昨收价 昨收盘",
    "volume": "volume vol 成交量 总手",
    "amount": "amount 成交额 成交金额 金额 money amt totalturnover",
    "turn": "turn turnoverrate 换手率 换手",
    "pct_chg": "pctchg pctchange pchange changepct 涨跌幅 涨幅",
    "change": "change pricechange 涨跌额 涨跌",
    "adj_factor": "adjfactor 复权因子 hfqfactor factor",
    "adj_close": "adjclose adjustedclose",
    "adjustflag": "adjustflag 复权状态",
    "tradestatus": "tradestatus 交易状态",
    "is_st": "isst 是否st 是否st股",
    "pe_ttm": "pettm 滚动市盈率 市盈率ttm",
    "pb_mrq": "pbmrq pb 市净率",
    "ps_ttm": "psttm 滚动市销率 市销率ttm",
    "pcf_ncf_ttm": "pcfncfttm 滚动市现率",
    "index_code": "indexcode 指数代码",
    "weight": "weight 权重",
    "calendar_date": "calendardate caldate",
    "is_trading_day": "istradingday isopen",
    "ipo_date": "ipodate listdate 上市日期",
    "out_date": "outdate delistdate 退市日期 终止上市日期",
    "update_date": "updatedate 更新日期",
    "industry": "industry 所属行业 行业",
    "start": "start startdate startdatetime 开始日期",
    "end": "end enddate enddatetime 结束日期",
    "change_reason": "changereason 变更原因",
}
_HOLDINGS_SPELLINGS = {
    "code": _CODE,
    "name": _NAME,
    "market": "交易市场 市场 市场名称 market exchange",
    "shares": "shares quantity 股份余额 股票余额 证券余额 当前拥股 证券数量 持仓数量 持股数量 当前持仓 持有数量 "
    "实际数量 库存数量 拥股数量 股票数量 volume position qty 参考持股 持仓 股数 数量",
    "sellable": "sellable 可用余额 可用数量 可用股份 股份可用 可卖数量 可卖股数 可用 canusevolume availablenow avlnow "
    "available",
}
# A unit in brackets after a name, in shares or yuan.
_UNITS = {"股": 1, "shares": 1, "手": 100, "lots": 100, "万股": 1e4, "万手": 1e6, "亿股": 1e8}
_UNITS |= {"元": 1, "yuan": 1, "cny": 1, "千元": 1e3, "万": 1e4, "万元": 1e4, "百万元": 1e6, "亿": 1e8, "亿元": 1e8}
_BRACKETS = re.compile(r"[(\[](.*?)[)\]]")


class Units(NamedTuple):
    """Multipliers to shares and to yuan."""

    volume: float
    amount: float


SHARES, LOTS, LOTS_AND_THOUSANDS = Units(1, 1), Units(100, 1), Units(100, 1000)
# A header that only one vendor writes, and that vendor's units. The bars themselves can overrule it.
_VENDOR_UNITS = {"tscode": LOTS_AND_THOUSANDS, "振幅": LOTS, "总手": LOTS}

Spellings = Mapping[str, tuple[str, int]]
"""The column name and the priority of each spelling."""


def _index_spellings(table: dict[str, str]) -> dict[str, tuple[str, int]]:
    return {key: (name, priority) for name, keys in table.items() for priority, key in enumerate(keys.split())}


MARKET_COLUMNS = {name.replace("_", ""): (name, 0) for name in COLUMN_NAMES} | _index_spellings(_MARKET_SPELLINGS)
HOLDINGS_COLUMNS = _index_spellings(_HOLDINGS_SPELLINGS)


class Column(NamedTuple):
    header: str
    name: str | None
    """None if the header is unknown, or another column has the same meaning."""
    unit: float | None


def _split_unit(header: str) -> tuple[str, float | None]:
    """The header without case, punctuation or a bracketed unit, and that unit."""
    text = unicodedata.normalize("NFKC", header).lower()
    unit = next((_UNITS[word] for word in _BRACKETS.findall(text) if word in _UNITS), None)
    return re.sub(r"[\W_]", "", _BRACKETS.sub("", text) if unit else text), unit


def _look_up_spelling(key: str, spellings: Spellings) -> tuple[str, int] | None:
    """CSIndex and Myquant write a name twice, as in 日期Date and available_now(avl_now); both must agree."""
    if key in spellings:
        return spellings[key]
    for split in range(1, min(len(key), 30)):
        left, right = spellings.get(key[:split]), spellings.get(key[split:])
        if left and right and left[0] == right[0]:
            return left
    return None


def resolve_columns(headers: Sequence[str], spellings: Spellings) -> tuple[Column, ...]:
    """Match each header to a column name; two columns of one spelling both keep it."""
    keys = [_split_unit(header) for header in headers]
    matches = [_look_up_spelling(key, spellings) for key, _ in keys]
    best = dict(sorted(filter(None, matches), reverse=True))
    return tuple(
        Column(header, match[0] if match and best[match[0]] == match[1] else None, unit)
        for header, match, (_, unit) in zip(headers, matches, keys, strict=True)
    )


def require_distinct_columns(columns: Sequence[Column], names: Sequence[str]) -> None:
    for name in names:
        if sum(column.name == name for column in columns) > 1:
            raise InputError(f"it has two {name} columns. Delete one.")


@lru_cache(maxsize=256)
def get_vendor_units(columns: tuple[Column, ...]) -> Units | None:
    """The units that the headers imply, after any bracketed unit has been applied."""
    if any(column.name == "volume" and column.unit for column in columns):
        return SHARES
    keys = {_split_unit(column.header)[0] for column in columns}
    return next((units for key, units in _VENDOR_UNITS.items() if key in keys), None)
