from pathlib import Path

import pytest

from qlib_film.data.holdings import Holdings, read_holdings
from qlib_film.errors import InputError

SHARES, SELLABLE = {"SH600000": 1200, "SZ000001": 500}, {"SH600000": 200, "SZ000001": 500}


def read_text(text, name="held.csv", encoding="gbk"):
    Path(name).write_bytes(text.encode(encoding))
    return read_holdings(name)


@pytest.mark.parametrize(
    "text",
    [
        "证券代码,当前拥股,可用数量,成本价,市值\n600000,1200,200,9.8,1\n000001,500,500,20,1\n",
        "stock_code,volume,can_use_volume,avg_price\n600000.SH,1200,200,9.8\n000001.SZ,500,500,20\n",
        "symbol,volume,available_now(avl_now),vwap\nSHSE.600000,1200,200,9.8\nSZSE.000001,500,500,20\n",
        '证券代码\t证券名称\t参考持股\t股票余额\t可用余额\t\r\n="600000"\t甲\t9\t1200.00\t200\t\r\n="000001"\t乙\t9\t500\t500\t\r\n',
        '币种,余额,可用\n人民币,10,10\n\n证券名称,证券代码,证券数量,可卖数量\n甲,600000,"1,200",200\n乙,1,500,500\n合计,,1700,700\n',
        "证券代码   证券名称   股份余额   股份可用\n-----------\n600000   甲   1200   200\n000001   乙   500   500\n",
        "Code;Shares;Sellable\n600000;1000;0\n;;\n1;500;500\nsh.600000;200;200\n600004;0;0\n",
    ],
)
def test_terminal_exports(text):
    assert read_text(text, "table.xls") == Holdings(SHARES, SELLABLE, [])


def test_other_securities_are_named_and_left_alone():
    rows = "600000,100\n510300,2000.5\n159915,300\n113050,10\n00700,100\n920002,100\n"
    ignored = ["SH510300", "SZ159915", "SH113050", "HK00700", "BJ920002"]
    assert read_text(f"code,shares\n{rows}") == Holdings({"SH600000": 100}, {"SH600000": 100}, ignored)


def test_an_account_may_be_empty():
    assert read_text("code,shares\n") == Holdings({}, {}, [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("600000,100\n000001,n/a\n", "data row 2 has no value in the shares column for 000001"),
        ("600000,-100\n", "data row 1 has -100"),
        ("600000,100.5\n", "data row 1 has 100.5"),
        (",100\n,200\n", "data row 1 has the code ''"),
        ("浦发银行,100\n", "data row 1 has the code '浦发银行'"),
    ],
)
def test_an_unreadable_row_is_refused(rows, message):
    with pytest.raises(InputError, match=f"held.csv: {message}"):
        read_text(f"code,shares\n{rows}")
