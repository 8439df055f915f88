"""Load the model's history from the cache, and estimate the days that the cache lacks."""

import hashlib
from importlib.metadata import version

import numpy as np

from qlib_film.console import log_info
from qlib_film.errors import InputError
from qlib_film.expressions import evaluate_panel
from qlib_film.market.codes import is_index
from qlib_film.market.reader import QlibDataReader
from qlib_film.risk.blas import limit_blas_threads
from qlib_film.risk.cache import ArrayCache
from qlib_film.risk.history import DailyInputs, EstimationSettings, HistoryBlock, extend_block, make_initial_block
from qlib_film.risk.styles import DAILY_RETURN, SIZE_PROXY_EXPRESSION, STYLE_EXPRESSIONS

# Increment when a change to the estimation alters the stored values.
CACHE_VERSION = 1
BLOCK_DAYS = 500
MAX_INDUSTRIES = 1000
_EXPRESSIONS = ["$close", DAILY_RETURN, "$industry", SIZE_PROXY_EXPRESSION, *STYLE_EXPRESSIONS.values()]


def read_daily_inputs(reader: QlibDataReader, codes: list[str], start: int, stop: int) -> DailyInputs:
    """Evaluate the model's expressions. One whose fields the data lacks is all NaN."""
    # No pool is passed, since the end of a stock's span in one can depend on later data.
    values = evaluate_panel(reader, _EXPRESSIONS, codes, start, stop).transpose(2, 0, 1).copy()
    close, returns, industries, size_proxy = values[:, :4].swapaxes(0, 1)
    if (industries >= MAX_INDUSTRIES).any():
        raise InputError(
            f"The field `industry` in {reader.root} reaches {np.nanmax(industries):g}; "
            f"expected industries numbered from 0 to {MAX_INDUSTRIES - 1}."
        )
    return DailyInputs(close > 0, returns, industries, size_proxy, values[:, 4:])


class HistoryStore:
    """One cache entry holds BLOCK_DAYS days, and is valid while the data up to its last day is unchanged."""

    def __init__(self, reader: QlibDataReader, settings: EstimationSettings) -> None:
        self._reader, self._settings = reader, settings
        identity = str(reader.root.resolve()), version("qlib_film"), CACHE_VERSION, BLOCK_DAYS, _EXPRESSIONS, settings
        self._cache = ArrayCache(hashlib.sha256(repr(identity).encode()).hexdigest()[:24])
        self._blocks: dict[int, HistoryBlock] = {}

    def check_day(self, day: int) -> None:
        if not 0 <= day < len(self._reader.days):
            raise InputError(f"Day {day} is outside the calendar; expected 0 to {len(self._reader.days) - 1}.")

    def get_block(self, day: int) -> HistoryBlock:
        self.check_day(day)
        index = day // BLOCK_DAYS
        if index not in self._blocks:
            block = self._load_block(index)
            if block is None or block.stop < self._get_stop(index):
                with self._cache.acquire_lock(), limit_blas_threads():
                    block = self._build_block(index)
            self._blocks[index] = block
        return self._blocks[index]

    def _get_stop(self, index: int) -> int:
        return min((index + 1) * BLOCK_DAYS, len(self._reader.days))

    def _load_block(self, index: int) -> HistoryBlock | None:
        if (arrays := self._cache.load(str(index))) is None:
            return None
        fingerprint, block = str(arrays.pop("fingerprint")), HistoryBlock(**arrays)
        if block.stop > len(self._reader.days):
            return None
        return block if fingerprint == self._reader.compute_history_fingerprint(block.stop - 1) else None

    def _build_block(self, index: int) -> HistoryBlock:
        """Continue from the latest valid block up to `index`."""
        reader, block, first_index = self._reader, make_initial_block(), 0
        for earlier in range(index, -1, -1):
            if loaded := self._blocks.get(earlier) or self._load_block(earlier):
                block, first_index = loaded, loaded.stop // BLOCK_DAYS
                break
        if block.stop == self._get_stop(index):
            return block
        if first_index < index:
            log_info(f"Estimating the risk model from {reader.days[block.stop]}; later calls read it from the cache.")
        indices = reader.manifest.get("indices", ())
        first_days = {code: spans[0][0] for code, spans in reader.read_pool("all").items() if code not in indices}
        for current in range(first_index, index + 1):
            stop = self._get_stop(current)
            listed = {code for code, first in first_days.items() if first < stop and not is_index(code)}
            codes = sorted(listed.union(block.codes.tolist()))
            inputs = read_daily_inputs(reader, codes, block.stop, stop)
            block = extend_block(block, current * BLOCK_DAYS, codes, inputs, self._settings)
            fingerprint = reader.compute_history_fingerprint(stop - 1)
            reader.require_unchanged(allow_append=True)
            self._cache.save(str(current), {"fingerprint": fingerprint, **vars(block)})
        return block
