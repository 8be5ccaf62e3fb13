"""`parity doctor`"""

import typer

from parity.cli.options import Device

_TONES = {"ok": "good", "warning": "warn", "broken": "bad"}


def doctor(device: Device = "auto") -> None:
    """Check the GPU, the compilers and each backend, and name the fix for what is missing."""
    from parity.backends import find_target
    from parity.report.conclusion import qualified
    from parity.report.parts import Entry, Section, Summary, counted, listed
    from parity.report.terminal import make_console, show_summary
    from parity.studies.doctor import examine

    target = find_target(None, device)
    checks = examine(target)
    broken = [check.subject for check in checks if check.state == "broken"]
    entries = [Entry(f"{c.subject}: {c.text}", c.state.ljust(7), _TONES[c.state]) for c in checks]
    warnings = sum(check.state == "warning" for check in checks)
    ready = "Ready: every backend works" + ("" if target.gpu else " on the CPU")
    gaps = [] if target.gpu else ["no GPU was tested"]
    gaps += [f"see {counted(warnings, 'warning')}"] if warnings else []
    summary = Summary(
        title=f"For {target.arch}, on {'the GPU' if target.gpu else 'the CPU'}",
        conclusion=[f"Not ready: {listed(broken)}." if broken else qualified(ready, gaps)],
        tone="bad" if broken else "warn" if warnings else "good",
        sections=[Section("Checks", entries, len(entries))],
        command="" if broken else "parity run smoke",
    )
    show_summary(summary, make_console())
    raise typer.Exit(3 if broken else 0)
