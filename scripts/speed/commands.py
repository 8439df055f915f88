"""The rows that need neither Qlib nor torch, whose imports would count towards their memory."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd

from qlib_film.data.convert import convert
from qlib_film.market.calendar import get_next_weekday
from qlib_film.market.codes import find_code_in_file_name, format_baostock_code, is_a_share
from qlib_film.market.reader import QlibDataReader
from speed.inputs import Inputs, Stopwatch


def _list_stock_files(inputs: Inputs) -> dict[str, Path]:
    named = {find_code_in_file_name(path.name) or "": path for path in sorted(inputs.source_directory.rglob("*.csv"))}
    return {code: path for code, path in named.items() if is_a_share(code)}


def convert_ours(inputs: Inputs, watch: Stopwatch) -> list[float]:
    """The answer is the highest raw close of a few stocks."""
    with tempfile.TemporaryDirectory(dir=inputs.source_directory.parent) as scratch:
        with watch:
            convert(inputs.source_directory, Path(scratch, "qlib"))
        reader, codes = QlibDataReader(Path(scratch, "qlib")), list(_list_stock_files(inputs))[:5]
        close, factor = (reader.read_many(codes, field, 0, len(reader.days)) for field in ("close", "factor"))
        return list(np.nanmax(close / factor, axis=1))


def convert_peer(inputs: Inputs, watch: Stopwatch) -> list[float]:
    with watch:
        for path in inputs.source_directory.rglob("*.csv"):
            pd.read_csv(path)
    return [
        pd.read_csv(path).query("volume > 0")["close"].max() for path in list(_list_stock_files(inputs).values())[:5]
    ]


def append_ours(inputs: Inputs, watch: Stopwatch) -> None:
    """Append one day through the command line, to a new conversion. Each stock's last bar is repeated."""
    with tempfile.TemporaryDirectory(dir=inputs.source_directory.parent) as scratch:
        target, new_day = Path(scratch, "qlib"), Path(scratch, "day.csv")
        days = convert(inputs.source_directory, target).days
        rows = pd.concat(pd.read_csv(path).tail(1) for path in _list_stock_files(inputs).values())
        rows = rows[rows["date"] == str(days[-1])]
        rows.assign(date=get_next_weekday(days)[0], preclose=rows["close"], pctChg=0).to_csv(new_day, index=False)
        command = [Path(sys.executable).with_name("qlib-film"), "convert", new_day, "--to", target, "--append"]
        with watch:
            subprocess.run(list(map(str, command)), check=True, capture_output=True)


def _make_tenfold_inputs(inputs: Inputs) -> Inputs:
    """Ten times the bars, as copies of the longer histories under new codes: there are too few codes to copy all."""
    directory = inputs.source_directory.with_name(f"{inputs.source_directory.name}_tenfold")
    if not directory.exists():
        (draft := directory.with_suffix(".new")).mkdir(exist_ok=True)
        stocks = sorted(_list_stock_files(inputs).items(), key=lambda item: item[1].stat().st_size)
        missing, longer = 10 * sum(path.read_bytes().count(b"\n") - 1 for _, path in stocks), stocks[len(stocks) // 2 :]
        codes = (f"{board}{number:04}" for board in ("sh.60", "sz.00", "sz.30", "sh.68") for number in range(10_000))
        for index, (new, (old, path)) in enumerate(zip(codes, cycle(longer))):
            # Each copy starts a day later, or it would count as the same firm under a new code.
            header, *_, bars = (
                path.read_text().replace(format_baostock_code(old), new).split("\n", index // len(longer) + 1)
            )
            (draft / f"{new}.csv").write_text(f"{header}\n{bars}")
            if (missing := missing - bars.count("\n")) <= 0:
                break
        draft.rename(directory)
    return replace(inputs, source_directory=directory)


def tenfold_ours(inputs: Inputs, watch: Stopwatch) -> list[float]:
    return convert_ours(_make_tenfold_inputs(inputs), watch)


def tenfold_peer(inputs: Inputs, watch: Stopwatch) -> list[float]:
    return convert_peer(_make_tenfold_inputs(inputs), watch)


def help_ours(inputs: Inputs, watch: Stopwatch) -> None:
    with watch:
        subprocess.run([Path(sys.executable).with_name("qlib-film"), "--help"], check=True, capture_output=True)
