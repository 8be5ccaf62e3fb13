"""What a config would run, as plain lines that `grep` and `wc` can read."""

from collections.abc import Sequence

from parity.audit.budget import cpu_work, memory_needed
from parity.core.case import Case
from parity.core.config import Config
from parity.core.sizes import show_size


def dry_run_lines(config: Config, cases: Sequence[Case]) -> list[str]:
    memory = [memory_needed(case, len(config.backends)) for case in cases]
    past = sum(cpu_work(case) > config.cpu_budget for case in cases)
    lines = [f"{'multiply-adds':>13}  {'memory':>10}  case"]
    lines += [
        f"{case.multiply_adds:>13.1e}  {show_size(size):>10}  {case.name}"
        for case, size in zip(cases, memory, strict=True)
    ]
    lines += ["", *(f"Left out: {line}" for line in config.left_out)] if config.left_out else []
    lines += ["", *config.notes] if config.notes else []
    lines += [
        "",
        f"Cases: {len(cases):,}. Backends: {', '.join(spec.name for spec in config.backends)}.",
        f"Each backend does {sum(case.multiply_adds for case in cases):.1e} multiply-adds. "
        f"The largest case needs {show_size(max(memory, default=0))}.",
    ]
    if past:
        lines.append(f"On a CPU, {past:,} are past cpu_budget: only the twin runs a part of each.")
    return lines
