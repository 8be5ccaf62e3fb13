"""The answer of `parity compare`, worked out from the stored run alone."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from parity.core.arch import SMALL_WORKSPACE, Arch, arch_of_gpu
from parity.core.sizes import show_size
from parity.cublas.profile import NOT_RECORDED, RECORDED_WRONG, file_to_extend
from parity.findings.marks import Marked, exit_status
from parity.findings.undecided import decided_nothing
from parity.report.changes import SIZES, Changes, change_tables, read_changes
from parity.report.conclusion import conclude, doubts, unfinished
from parity.report.defaults import about_builds, about_defaults
from parity.report.parts import Entry, Section, Summary, counted
from parity.store import Run
from parity.store.info import scope
from parity.studies.compare import sized_name


def summarize_compare(run: Run, marked: Marked, audit: Summary, fail_on: str) -> Summary:
    """The answer and its table. Of the run's own summary, only what fails stays on the screen."""
    changes, on_gpu = read_changes(run), run.info.device == "cuda"
    answer, *context = headline(run)
    said, tone = conclude(run, marked)
    # With no GPU, the answer does not rest on the frameworks, which skip the large cases.
    caveats = doubts(run) if on_gpu else scope(run.info).source_notes
    recorded = _recorded_faults(run)
    summary = replace(
        audit,
        conclusion=[*unfinished(run), answer, *recorded, *said[:1] * (tone == "bad")],
        context=[*context, *caveats],
        tone="warn" if tone == "good" and (recorded or decided_nothing(run)) else tone,
    )
    if changes is None:
        return replace(summary, context=list(dict.fromkeys([*context, said[0], *doubts(run)])))
    aside = said if on_gpu else [*said, *audit.notes]
    reasons = [Entry(f"{case}: {why}") for case, why in changes.undecided.items()]
    fails = tone == "bad" or exit_status(run, fail_on) == 1
    shown = ("Findings", *["Differences"] * (fail_on == "different")) if fails else ()
    sections = [
        *[Section("Undecided", reasons, brief=3, minor=True)] * bool(reasons),
        Section("The backends", [Entry(line) for line in aside if line not in caveats], brief=0),
        *(each if each.title in shown else replace(each, brief=0) for each in audit.sections),
    ]
    tables = change_tables(run, changes)
    return replace(
        summary,
        tables=[*tables, *(replace(table, brief=0) for table in audit.tables)],
        sections=sections,
        notes=audit.notes * on_gpu,
        leads_with_table=bool(tables),
    )


def headline(run: Run) -> list[str]:
    """The conclusion first, then what qualifies it."""
    arch, changes = arch_of_gpu(run.info.arch), read_changes(run)
    once = f"Both sizes are {show_size(arch.workspace)} on {arch}: compared once."
    sizes = [once] if arch.workspace == SMALL_WORKSPACE else []
    builds, defaults = about_builds(run.info), about_defaults(run.info, arch)
    if run.info.device == "cuda":
        answer, measured = _on_gpu(run, arch)
        return [" ".join([*builds, answer]), measured, *sizes, *defaults]
    if changes and changes.arch == arch.name:
        return [*_replayed(changes), *builds, *defaults]
    unmeasured = f"No GPU and no profile of {arch}, so nothing is measured on it."
    if not changes and arch.workspace != SMALL_WORKSPACE:  # it would have had a profile
        unmeasured = "No GPU, and --backends leaves out cublas, so no case is decided."
    lines = [_judging_by(changes), unmeasured] if changes else [unmeasured, *sizes]
    return [*lines, *builds, *defaults]


def next_command(run: Run, flags: Sequence[str]) -> str:
    """What to run on the missing GPU, if anything. `flags` are those that chose the cases."""
    if run.info.device == "cuda":
        return ""
    changes, arch = read_changes(run), run.info.arch
    if not changes or changes.arch != arch or NOT_RECORDED not in changes.undecided.values():
        return f"parity compare {shlex.join(['--arch', arch, *flags])}  # on an {arch} GPU"
    words = [word for word in flags if word != "--config"]
    if flags and "--config" not in flags:
        words = [word for name in run.cases for word in ("--case", name)]
    words += ["--out", file_to_extend(changes.profile)]
    return f"parity profile {shlex.join(words)}  # on an {changes.gpu}"


def _recorded_faults(run: Run) -> list[str]:
    """A replay has no result there, so no verdict counts them."""
    rows = run.results[run.results["label"] == RECORDED_WRONG].drop_duplicates("case")
    if rows.empty:
        return []
    case, detail = rows.iloc[0][["case", "detail"]]
    example = f"{case} ({detail.removeprefix(RECORDED_WRONG + ': ')})"
    return [f"On the real GPU, cuBLAS was wrong on {counted(len(rows), 'case')}, e.g. {example}."]


def _count(run: Run, a: str, b: str) -> tuple[int, int]:
    """The cases that differ, and the cases compared."""
    verdicts = run.pairs.loc[(run.pairs["a"] == a) & (run.pairs["b"] == b), "verdict"]
    return int((verdicts == "different").sum()), int((verdicts != "not_compared").sum())


def _on_gpu(run: Run, arch: Arch) -> list[str]:
    sizes = sorted({SMALL_WORKSPACE, arch.workspace})
    had = run.results.groupby("backend")["workspace_bytes"].max().dropna()
    answer = _against(run, arch, "paddle", "Paddle", sizes)
    if any(had.get(sized_name("paddle", size), size) != size for size in sizes):
        itself = _against(run, arch, "torch", "itself", sizes[:-1])
        answer = f"This Paddle build ignores the workspace setting. {itself}"
    elif not answer:
        itself = _against(run, arch, "torch", "itself", sizes[:-1])
        answer = f"No case ran in both PyTorch and Paddle. {itself}"
    machine = run.info.machine
    gpu = f"{machine.get('gpu')} ({machine.get('gpu_arch')})"
    if machine.get("gpu_arch") == arch.name:
        return [answer.strip(), f"Measured on {gpu}, with TF32 off."]
    policy = f"Not measured on {arch}: this is {gpu} with {arch}'s workspace sizes and TF32 off."
    return [f"On {gpu}: {answer.strip()}", policy]


def _against(run: Run, arch: Arch, kind: str, called: str, sizes: list[int]) -> str:
    """PyTorch at the target's size against this kind at each size; empty if they never met."""
    parts = []
    for size in sizes:
        differ, cases = _count(run, sized_name("torch", arch.workspace), sized_name(kind, size))
        if cases:
            rest = len(run.cases) - cases
            apart = f" ({rest} more did not run in both)" if rest else ""
            parts.append(f"from {called} at {show_size(size)} on {differ} of {cases} cases{apart}")
    return (
        f"PyTorch at {show_size(arch.workspace)} differs {', and '.join(parts)}." if parts else ""
    )


def _replayed(changes: Changes) -> list[str]:
    name = Path(changes.profile).name
    origin = f"There is no GPU here: this replays the profile {name}, with TF32 off."
    if not changes.decided:
        cases = counted(len(changes.undecided), "case")
        reasons = Counter(changes.undecided.values()).most_common(1)
        why = [f"{counted(count, 'case')}: {_remedied(reason)}." for reason, count in reasons]
        return [f"No answer: 0 of {cases} decided for {changes.source}.", *why, origin]
    return [f"On {changes.source}, the workspace changes the bits of {_counts(changes)}.", origin]


def _remedied(reason: str) -> str:
    remedy = ". Record what is missing with `parity profile`, and give its file as --profile"
    return reason + remedy * (reason == NOT_RECORDED)


def _judging_by(changes: Changes) -> str:
    guide = f"{changes.source} ({changes.arch})"
    if not changes.decided:
        return f"No answer: 0 of {counted(len(changes.undecided), 'case')} decided by {guide}."
    return f"At risk, judging by {guide}: {_counts(changes)}."


def _counts(changes: Changes) -> str:
    undecided = f"; {len(changes.undecided):,} more undecided" if changes.undecided else ""
    return f"{len(changes.changed):,} of {counted(changes.decided, 'case')} ({SIZES}){undecided}"
