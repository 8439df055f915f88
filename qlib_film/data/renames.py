"""Find firms that changed their code: vendors serve one history under both codes."""

import numpy as np
import polars as pl

from qlib_film.data.bar_buffer import OPENING_DAYS, BarBuffer
from qlib_film.data.quality_log import DataQualityLog
from qlib_film.data.state import HistoryConflict
from qlib_film.market.codes import decode_code, is_a_share

_MIN_EQUAL_SHARE = 0.95


def _group_equal_openings(openings: pl.DataFrame | None) -> set[tuple[int, ...]]:
    if openings is None:
        return set()
    by_code = openings.group_by("code", maintain_order=True).agg(
        signature=pl.struct("date", "close", "volume").hash().bitwise_xor(),
        is_evidence=(pl.len() == OPENING_DAYS) & (pl.col("volume").n_unique() > 1),
    )
    groups = by_code.filter("is_evidence", pl.col("signature").is_duplicated()).group_by("signature").agg("code")
    return {tuple(ids) for ids in groups["code"].to_list() if all(is_a_share(decode_code(i)) for i in ids)}


def _read_volumes(buffer: BarBuffer, code_id: int) -> dict[int, float]:
    columns = buffer.read(range(code_id, code_id + 1))
    is_traded = columns["volume"] > 0
    return dict(zip(columns["date"][is_traded].view(np.int64).tolist(), columns["volume"][is_traded], strict=True))


def find_renames(
    buffer: BarBuffer, openings: pl.DataFrame | None, old_openings: pl.DataFrame | None, quality_log: DataQualityLog
) -> dict[int, int]:
    """The new code id of each old one: the code that trades last. `old_openings` are those before an append."""
    renamed = {}
    for code_ids in sorted(_group_equal_openings(openings) - _group_equal_openings(old_openings)):
        if old_openings is not None and old_openings["code"].is_in(code_ids).any():
            raise HistoryConflict(f"{' and '.join(map(decode_code, code_ids))} are one firm under two codes")
        volumes = {code_id: _read_volumes(buffer, code_id) for code_id in code_ids}
        *others, new = sorted(code_ids, key=lambda code_id: (max(volumes[code_id]), code_id))
        for old in others:
            if len(volumes[old].items() & volumes[new].items()) > _MIN_EQUAL_SHARE * len(volumes[old]):
                renamed[old] = new
                quality_log.add("renamed codes counted once", f"{decode_code(old)} is now {decode_code(new)}")
    return renamed
