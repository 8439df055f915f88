"""Parse security codes, and classify the security that a code denotes."""

import re
from functools import lru_cache

_EXCHANGES = {"sh": "SH", "ss": "SH", "sse": "SH", "shse": "SH", "xshg": "SH", "bj": "BJ", "of": "OF"}
_EXCHANGES |= {"sz": "SZ", "szse": "SZ", "xshe": "SZ", "bse": "BJ", "bjse": "BJ", "csi": "SH"}
_EXCHANGE = "|".join(sorted(_EXCHANGES, key=len, reverse=True))
_WITH_EXCHANGE = re.compile(
    rf"(?<![a-z])({_EXCHANGE})[._\-#: ]?(\d{{6}})(?!\d)|(?<!\d)(\d{{6}})[._\-#: ]?({_EXCHANGE})(?![a-z])"
)
# Spreadsheets drop leading zeros, or guard them with a quote or a formula.
_BARE = re.compile(r"""[='"]*(\d{1,6})(?:\.0)?"?""")
_NUMBER_IN_NAME = re.compile(r"(?<!\d)(?:60|68|00|30|39|43|8[37]|92)\d{4}(?!\d)")
_BEIJING_PREFIXES = ("4", "8", "92")
_SHANGHAI_PREFIXES = ("5", "6", "7", "9", "11")
_EXCHANGE_ORDER = ("BJ", "OF", "SH", "SZ")


def _parse_qualified_code(text: str) -> str | None:
    found = _WITH_EXCHANGE.search(text.lower())
    return _EXCHANGES[found[1] or found[4]] + (found[2] or found[3]) if found else None


@lru_cache(maxsize=1 << 16)
def parse_code(text: str) -> str | None:
    """Qlib's spelling of a code. A bare number is a stock, so 000001 is Ping An Bank and not the index.

    >>> [parse_code(text) for text in ("sh.600000", "000001.XSHE", "2", "920002", "total")]
    ['SH600000', 'SZ000001', 'SZ000002', 'BJ920002', None]
    """
    bare = _BARE.fullmatch(text.strip())
    if not bare:
        return _parse_qualified_code(text)
    number = bare[1].zfill(6)
    if number.startswith(_BEIJING_PREFIXES):
        return f"BJ{number}"
    return ("SH" if number.startswith(_SHANGHAI_PREFIXES) else "SZ") + number


def has_exchange(text: str) -> bool:
    return _parse_qualified_code(text) is not None


def encode_code(code: str) -> int:
    """An integer id that sorts like the code."""
    return _EXCHANGE_ORDER.index(code[:2]) * 1_000_000 + int(code[2:])


def decode_code(code_id: int) -> str:
    exchange, number = divmod(int(code_id), 1_000_000)
    return f"{_EXCHANGE_ORDER[exchange]}{number:06}"


def find_code_in_file_name(name: str) -> str | None:
    numbers = _NUMBER_IN_NAME.findall(name)
    return _parse_qualified_code(name) or (parse_code(numbers[0]) if len(numbers) == 1 else None)


def format_baostock_code(code: str) -> str:
    return f"{code[:2].lower()}.{code[2:]}"


def is_index(code: str) -> bool:
    return code.startswith(("SH000", "SZ399"))


def is_a_share(code: str) -> bool:
    """Whether `code` is a Shanghai or Shenzhen A share."""
    return code.startswith(("SH60", "SH68", "SZ00", "SZ30"))


def is_beijing(code: str) -> bool:
    return code.startswith("BJ")


def is_star(code: str) -> bool:
    return code.startswith("SH68")


def is_chinext(code: str) -> bool:
    return code.startswith("SZ30")
