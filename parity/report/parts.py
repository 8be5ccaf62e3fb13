"""What a view is made of, whatever its format. All text here is plain, and may be the user's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from parity.core.rows import FAULTS, RunInfo
from parity.findings.diff import NEWS
from parity.findings.marks import Finding, has_kernel
from parity.store.info import scope

FILE_LIMIT = 100  # entries of one section in a file; the CSVs have the rest
_TONES = {
    **dict.fromkeys(("wrong", *FAULTS, *NEWS), "bad"),
    **dict.fromkeys(("reduced", "incomparable", "changed bits"), "warn"),
    "fixed": "good",
}


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    labels: list[str]  # the leading columns, which hold text
    figures: list[str]  # the rest, which are aligned right and never cut
    rows: list[list[str]]
    caption: str = ""
    brief: int = 12  # the most rows that the terminal shows without --verbose
    minor: bool = False  # left out, sooner than the other parts be shortened


@dataclass(frozen=True, slots=True)
class Entry:
    text: str
    tag: str = ""  # a word such as `wrong`, set apart from the text
    tone: str = "plain"  # good, warn, bad or plain
    example: str = ""  # a case name
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    entries: list[Entry]
    brief: int = 6  # the most entries that the terminal shows without --verbose
    minor: bool = False  # shortened first, where the screen is full
    whole: bool = False  # it is one finding: the terminal shows all of it, or only its title


@dataclass(frozen=True, slots=True)
class Summary:
    title: str
    conclusion: list[str]
    tone: str
    tables: list[Table] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    context: list[str] = field(default_factory=list)  # lines that qualify the conclusion
    command: str = ""  # the next one worth typing
    leads_with_table: bool = False  # in Markdown, so that it can be pasted

    @property
    def parts(self) -> list[Table | Section]:
        return [*self.tables, *self.sections]


def name_of(info: RunInfo, who: Sequence[str]) -> str:
    """A backend or a pair, outside the table that gives each backend's fidelity."""
    modelled = [info.backends.get(name, {}).get("fidelity") == "modelled" for name in who]
    return " vs ".join(who) + (" (modelled)" if any(modelled) else "")


def pair_order(info: RunInfo) -> list[tuple[str, str]]:
    """The kernel's pairs come last: users want their frameworks to agree with each other."""
    return sorted(dict.fromkeys(scope(info).pairs), key=lambda pair: has_kernel(info, pair))


def entries_of(info: RunInfo, findings: Sequence[Finding]) -> list[Entry]:
    """Backends of which exactly the same can be said share an entry."""
    alike: dict[Finding, list[str]] = {}
    for finding in findings:
        shared = replace(finding, who=finding.who if len(finding.who) > 1 else ())
        alike.setdefault(shared, []).append(name_of(info, finding.who))
    entries = []
    for finding, names in alike.items():
        count = counted(finding.count, "case") + (" each" if len(names) > 1 else "")
        label = shorten(f": {finding.label}").rstrip(".") if finding.label else ""
        known = f" Known: {finding.known}" if finding.known else ""
        entries.append(
            Entry(
                text=f"{listed(names)}, {count}{label}.{known}",
                tag=finding.kind,
                tone="plain" if finding.known else _TONES.get(finding.kind, "plain"),
                example=finding.example,
                detail=shorten(finding.detail),
            )
        )
    return entries


def printable(text: str) -> str:
    """Spells out control characters, which could drive a terminal or break XML."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else f"{text[:limit].rsplit(' ', 1)[0]} ..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def figure(value: Any) -> str:
    """At most 11 characters."""
    if pd.isna(value):
        return "-"
    if isinstance(value, float) or value >= 10**9:
        return f"{value:.1e}" if value else "0"
    return f"{value:,}"


def formats(rows: pd.DataFrame) -> "pd.Series[str]":
    """As case names spell them: `bf16`, or `bf16:fp32`."""
    widened = rows["dtype"] + ":" + rows["out_dtype"]
    return rows["dtype"].where(rows["dtype"] == rows["out_dtype"], widened)
