"""The folders and their imports are as docs/architecture.md lists them."""

import ast
import re
import subprocess
import sys

from program import ROOT

PACKAGE = ROOT / "parity"
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def imported_layers(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            names += [each.name for each in node.names] if isinstance(node, ast.Import) else []
            yield from (
                f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "parity"
            )


def test_a_folder_imports_only_from_those_above_it():
    assert set(LAYERS) == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    for depth, layer in enumerate(LAYERS):
        assert set(imported_layers(layer)) <= set(LAYERS[: depth + 1]), layer
    assert not set(imported_layers("worker"))


def modules_after(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True, cwd=ROOT).split())


def test_starting_and_reading_a_config_import_nothing_heavy():
    loaded = modules_after("import parity.cli, parity.sweep, parity.sweep.selection")
    assert not loaded & {"torch", "numpy", "pandas"}


def test_findings_need_no_torch():
    assert "torch" not in modules_after("import parity.findings.diff")


def test_a_run_imports_neither_paddle_nor_slow_readers_in_the_main_process():
    config = {"backends": ["paddle"], "sweeps": [{"shapes": "2x2x2"}]}
    loaded = modules_after(f"import parity; parity.run({config}, device='cpu')")
    assert not loaded & {"paddle", "ml_dtypes", "transformers"}
