"""What the records of two results show to differ. `parity explain` puts it to the test."""

from parity.core.rows import Result


def observed_cause(a: Result, b: Result) -> str:
    """Named after the first difference, which is the one that moves the most bits."""
    logged = bool(a.algorithm and b.algorithm)
    candidates = {
        "compute type": (a.compute_type, b.compute_type),
        "merge format": (a.merge, b.merge),
        "slices of K": (a.splits, b.splits),
        "algorithm": (a.algorithm, b.algorithm),
        "tile": (a.tile, b.tile),
        "workspace used": (a.workspace_used, b.workspace_used) if logged else (None, None),
        "plan": (a.plan, b.plan),
    }
    for label, (left, right) in candidates.items():
        if left != right and not {left, right} & {None, ""}:
            return f"{label}: {left} for {a.backend}, {right} for {b.backend}"
    return ""
