"""Byte counts, as people write and read them."""

import re
from fractions import Fraction

from parity.core.errors import InputError

_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}


def parse_size(text: str) -> int:
    """Reads `32MiB`, `8.125 MiB`, `32M`, plain bytes, and cuBLAS's `:KiB:count` pairs, summed."""
    spelling = re.sub(r"\s", "", text.lower())
    if re.fullmatch(r"(:\d{1,12}:\d{1,12})+", spelling):
        pairs = re.findall(r":(\d+):(\d+)", spelling)
        return sum(int(kib) * int(count) for kib, count in pairs) * 1024
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?)(?:([kmg])(ib?|b)?|b)?", spelling)
    if not match:
        raise InputError(f"{text[:80]!r} is not a size. Write it like 32MiB, 0 or :4096:8.")
    number, prefix, suffix = match.groups()
    if suffix == "b":
        raise InputError(
            f"{text!r} could count in 1000s or in 1024s. Write {number}{prefix.upper()}iB."
        )
    size = Fraction(number) * (_UNITS[f"{prefix.upper()}iB"] if prefix else 1)
    if size.denominator != 1:
        raise InputError(f"{text!r} is not a whole number of bytes. Write it in KiB.")
    return int(size)


def show_size(size: int) -> str:
    unit = next((name for name, scale in _UNITS.items() if size >= scale), "B")
    return f"{size / _UNITS[unit]:.4g} {unit}"
