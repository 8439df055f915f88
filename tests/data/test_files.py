"""Files as users save them give the same directory as clean ones, or a message that names the cause."""

import gzip
import re
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from qlib_film.data import files
from qlib_film.data.convert import convert
from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from tests.helpers import activate_directory, make_bars, make_film_dataset, read_file_contents

BARS = pl.concat([make_bars(code, np.arange(1010, 1022) / 100) for code in ("sh.600000", "sz.000001")])
PROFIT = pl.DataFrame(
    {"code": "sz.000001", "pubDate": ["2020-01-08", "2020-01-15"], "statDate": ["2019-09-30", "2019-12-31"]}
).with_columns(roeAvg=pl.Series([0.0746, -0.12]), netProfit=pl.Series([1234567.5, -2500.25]))
DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)")


TEXT_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";")),
    "upper case": str.upper,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "classic mac": lambda text: text.replace("\n", "\r"),
    "aligned": lambda text: text.replace(",", "   "),
    "utf-16": lambda text: text.encode("utf-16"),
    "gbk title": lambda text: f"日线数据\n\n{text}".encode("gbk"),
    "dated title": lambda text: f"Date,2020-02-01\n{text}",
    "total row": lambda text: f"{text}合计,,,1,2\n",
    "full-width digits": lambda text: text.replace("7", "\uff17"),
    "empty rows": lambda text: text.replace("\n", "\n,,,\n\n"),
    "repeated header": lambda text: text + text,
    "spaces": lambda text: text.replace(",", " , "),
    "compact dates": lambda text: DATE.sub(r"\1\2\3", text),
    "slashed dates": lambda text: DATE.sub(lambda m: f"{m[1]}/{int(m[2])}/{int(m[3])}", text),
    "american dates": lambda text: DATE.sub(r"\2/\3/\1", text),
    "chinese dates": lambda text: DATE.sub(r"\1年\2月\3日", text),
    "timestamps": lambda text: DATE.sub(r"\g<0> 00:00:00", text),
    "suffix codes": lambda text: re.sub(r"(sh|sz)\.(\d{6})", r"\2.\1", text),
    "bare codes": lambda text: re.sub(r"(sh|sz)\.0*", "", text),
}


def convert_saved(name, save):
    Path(name).mkdir()
    for stem, rows in {"bars": BARS, "profit": PROFIT}.items():
        save(rows, Path(name, stem))
    convert(name, f"{name}_qlib")
    return read_file_contents(f"{name}_qlib")


@pytest.fixture
def clean():
    return convert_saved("clean", lambda rows, stem: rows.write_csv(stem.with_suffix(".csv")))


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants(clean, variant):
    def save(rows, stem):
        text = TEXT_VARIANTS[variant](rows.write_csv())
        stem.with_suffix(".csv").write_bytes(text if isinstance(text, bytes) else text.encode())

    assert convert_saved("saved", save) == clean


def save_zipped(rows, stem):
    with zipfile.ZipFile(stem.with_suffix(".zip"), "w") as archive:
        archive.writestr("table.csv", rows.write_csv())


def split_by(column):
    def save(rows, stem):
        for n, part in enumerate(rows.partition_by(column if column in rows.columns else "code")):
            part.write_csv(f"{stem}_{n}.csv")

    return save


@pytest.mark.parametrize(
    "save",
    [
        lambda rows, stem: rows.write_parquet(stem.with_suffix(".parquet")),
        lambda rows, stem: rows.write_excel(stem.with_suffix(".xlsx"), position="B3"),
        lambda rows, stem: stem.with_suffix(".csv.gz").write_bytes(gzip.compress(rows.write_csv().encode())),
        lambda rows, stem: rows.reverse().select(rows.columns[::-1]).to_pandas().to_csv(stem.with_suffix(".CSV")),
        save_zipped,
        split_by("date"),
        split_by("code"),
    ],
)
def test_formats_and_layouts(clean, save):
    assert convert_saved("saved", save) == clean


def test_ambiguous_dates_are_refused():
    Path("a.csv").write_text(DATE.sub(r"\3/\2/\1", BARS[:3].write_csv()))
    with pytest.raises(InputError, match=r"a.csv: data row 1 has '06/01/2020'.*ambiguous"):
        convert("a.csv", "qlib")


def test_stray_files_are_named_and_skipped(clean):
    Path("clean/notes.txt").write_text("buy low")
    Path("clean/[red]chart.png").write_bytes(b"\x89PNG")
    assert "[red]chart.png, notes.txt" in str(convert("clean", "again"))
    assert read_file_contents("again") == clean


def test_a_file_past_the_limit_is_refused_before_it_is_unpacked(monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10_000)
    Path("a.csv.gz").write_bytes(gzip.compress(b"0" * 5_000_000))
    with pytest.raises(InputError, match="holds more than"):
        convert("a.csv.gz", "qlib")


class TestRealFiles:
    def convert_case(self, shared, case):
        summary = convert(shared / "as_saved" / case, "qlib")
        return summary, QlibDataReader(Path("qlib"))

    def test_back_adjusted_with_profit(self, shared):
        _, reader = self.convert_case(shared, "back_adjusted_with_profit")
        day = list(reader.days.astype(str)).index("2020-12-31")
        close = reader.read("SZ000001", "close", day - 1, day + 1)
        assert close[1] / close[0] - 1 == pytest.approx(0.0073, abs=5e-5)
        late = list(reader.days.astype(str)).index("2020-06-18")
        assert len(set(reader.read("SH600518", "net_profit", late - 1, late + 5).tolist())) == 1

    @pytest.mark.parametrize(
        "case", ["bom_forward_adjusted", "index_column_crlf", "shuffled_columns", "other_file_name"]
    )
    def test_vwap_lies_in_the_day_s_range(self, shared, case):
        summary, reader = self.convert_case(shared, case)
        low, vwap, high = (reader.read_many(summary.stocks, f, 0, len(reader.days)) for f in ("low", "vwap", "high"))
        assert np.isfinite(vwap).any() and not ((vwap < low) | (vwap > high)).any()
        assert "vwap is clipped" not in str(summary)

    def test_a_missing_field_is_named(self, shared):
        self.convert_case(shared, "no_code_column")
        activate_directory("qlib")
        with pytest.raises(InputError, match="missing the fields turn"):
            make_film_dataset({"train": (None, None)}, instruments="all")

    def test_indices_stay_out_of_the_pools(self, shared):
        summary, reader = self.convert_case(shared, "one_day_many_stocks")
        assert len(summary.indices) > 1 and not set(summary.indices) & set(reader.read_pool("all"))

    def test_monthly_bars_are_refused(self, shared):
        with pytest.raises(InputError, match="not daily bars"):
            self.convert_case(shared, "monthly_bars")

    def test_a_gbk_security_list_is_read(self, shared):
        shutil.copytree(shared / "as_saved/gbk_stock_list", "files")
        BARS.write_csv("files/bars.csv")
        assert "skipped" not in str(convert("files", "qlib"))


def test_a_large_compressed_file_is_measured_without_being_held(monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 30 << 20)
    Path("a.csv.gz").write_bytes(gzip.compress(BARS.write_csv().encode() + b"0" * (31 << 20), 1))
    tracemalloc.start()
    with pytest.raises(InputError, match="holds more than"):
        convert("a.csv.gz", "qlib")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 << 20


def test_hidden_directories_are_read_only_without_visible_bars(clean):
    shutil.copytree("clean", "home/.qlib/csv_data")
    convert("home", "hidden")
    BARS.with_columns(close=1.0).write_csv("home/.qlib/csv_data/bars.csv")
    shutil.copytree("clean", "home/current")
    convert("home", "visible")
    assert read_file_contents("hidden") == read_file_contents("visible") == clean


def test_the_content_decides_how_an_xls_file_is_read(clean):
    Path("saved").mkdir()
    BARS.write_excel("bars.xlsx")
    Path("bars.xlsx").rename("saved/bars.xls")
    Path("saved/profit.xls").write_text(PROFIT.write_csv(separator="\t"))
    convert("saved", "qlib")
    assert read_file_contents("qlib") == clean
