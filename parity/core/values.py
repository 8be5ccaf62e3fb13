"""Numbers, switches and shapes, as people write them."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection
from decimal import Decimal

from parity.core.errors import InputError, bad_choice
from parity.core.limits import check_shape
from parity.core.operand import Shape

MAX_INTEGER = 2**63 - 1
MAX_RANK = 8
_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def plain_characters(text: str) -> str:
    """Undoes what editors and input methods do: full-width digits, no-break spaces, true minus."""
    if not text.isascii():
        # Superscripts are kept, and so refused: NFKC would turn 2¹⁰ into 210.
        text = "".join(
            c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in text
        ).replace("\N{MINUS SIGN}", "-")
    return text.strip()


def _plain(text: str) -> str:
    return plain_characters(text).lower()


def parse_count(text: str) -> int:
    """Reads `4096`, `4_096`, `2^28` and `1e9`."""
    spelling = _plain(text).replace("_", "")
    value = Decimal(-1)
    if power := re.fullmatch(r"(\d{1,2}) *(?:\^|\*\*) *(\d{1,2})", spelling):
        value = Decimal(int(power[1]) ** int(power[2]))
    elif re.fullmatch(r"\+?\d{1,30}(\.0|(\.\d{1,20})?e\+?\d{1,2})?", spelling):
        value = Decimal(spelling)
    if value > MAX_INTEGER:
        raise InputError(f"{text[:80]!r} is too large. Keep it below 2^63.")
    if value < 0 or value != int(value):
        raise InputError(f"{text[:80]!r} is not a whole number of 0 or more. Write it like 4096.")
    return int(value)


def parse_positive(text: str) -> int:
    if (value := parse_count(text)) == 0:
        raise InputError("this cannot be 0. Write 1 or more.")
    return value


def parse_number(text: str) -> float:
    try:
        value = float(_plain(text))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{text[:80]!r} is not a finite number. Write it like 0.5 or 1e-3.")
    return value + 0.0  # -0.0 equals 0.0, so it must not give the same case a second name


def parse_switch(text: str) -> bool:
    if (spelling := _plain(text)) not in _SWITCHES:
        raise InputError(f"{text[:80]!r} is not a switch. Write true or false.")
    return _SWITCHES[spelling]


def choice(what: str, choices: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (spelling := _plain(text)) not in choices:
            raise bad_choice(what, text, choices)
        return spelling

    return parse


def optional(what: str, choices: tuple[str, ...], absent: str = "none") -> Callable[[str], str]:
    """The word for `absent` reads as the empty text."""
    parse = choice(what, (absent, *choices))
    return lambda text: parse(text).replace(absent, "")


def parse_sizes(text: str) -> Shape:
    """Reads `8`, `2x3`, `2 X 3` and `2×3`."""
    parts = re.split("[x×]", _plain(text))
    if len(parts) > MAX_RANK:
        raise InputError(f"{text[:80]!r} has too many dimensions. Use at most {MAX_RANK}.")
    return tuple(parse_count(part.strip()) for part in parts)


def parse_shape(text: str) -> tuple[int, int, int]:
    """Reads MxNxK: `128x768x32768`, `4096 x 4096 x 64` and `4096×4096×64`."""
    try:
        m, n, k = parse_sizes(text)
    except ValueError:
        raise InputError(
            f"{text[:80]!r} is not a shape. Write MxNxK in whole numbers, like 128x768x4096."
        ) from None
    check_shape(m, n, k)
    return m, n, k


def parse_glob(text: str) -> str:
    """Over case names, which have no spaces or quotes, and spell a shape with `x`."""
    return re.sub(r"[\s“”\u2018\u2019]", "", plain_characters(parse_name(text))).replace("×", "x")


def parse_name(text: str) -> str:
    if not text.strip() or any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in text):
        raise InputError(f"{text[:80]!r} is empty or has a control character. Use plain text.")
    return text
