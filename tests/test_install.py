"""The README's commands, run from a built wheel outside the checkout."""

import re
import shlex
import subprocess
import sys
import zipfile
from itertools import filterfalse

import pytest
import warm
from program import ROOT, call

from parity import __version__, read_run

README = (ROOT / "README.md").read_text()
COMMANDS = dict.fromkeys(map(str.strip, re.findall(r"^parity (\w[^#\n]*)", README, re.MULTILINE)))
SCRIPTS = {  # the reader's own
    "original.py": "import torch; torch.ones(4, 8) @ torch.arange(24.0).reshape(8, 3)",
    "port.py": "import paddle; paddle.ones([4, 8]) @ paddle.arange(24.0).reshape([8, 3])",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file_of_the_package(installed):
    def files(folder):
        paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}

    configs = {f"configs/{name}" for name in files(ROOT / "configs")}
    assert files(installed / "parity") == files(ROOT / "parity") | configs
    assert list(installed.glob("*.dist-info/licenses/LICENSE"))
    assert call("--version", cwd=installed, env={"PYTHONPATH": ""}) == f"parity {__version__}"


def on_transformer_shapes(command):
    return "hopper" in command or command.startswith("compare")


def type_in(commands, folder, env):
    for command in commands:
        words = shlex.split(re.sub(r"--seconds \d+", "--seconds 1", command))
        if "--repro" in words:  # Paddle's real faults on a CPU would decide the status
            words += ["--backends", "kernel"]
        if words[0] == "explain":  # test_docs.py runs its experiments, which are slow
            words += ["--budget", "0"]
        call(*words, cwd=folder, env=env)


@pytest.fixture
def env(installed, tmp_path):
    env = {"PYTHONPATH": str(installed), "CUDA_VISIBLE_DEVICES": ""}
    with warm.serving(**env):
        where = [warm.python("parity"), "-c", "import parity; print(parity.__file__)"]
        assert str(installed) in subprocess.check_output(where, text=True, cwd=tmp_path)
        yield env


def test_the_readmes_commands_work_in_order(env, tmp_path):
    example = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    for name, source in {**SCRIPTS, "gemm.py": example}.items():
        (tmp_path / name).write_text(source)
    subprocess.run([warm.python("parity"), "-c", example], cwd=tmp_path, check=True)
    type_in(filterfalse(on_transformer_shapes, COMMANDS), tmp_path, env)
    assert read_run(tmp_path / "reports/monday").complete


@pytest.mark.long
def test_the_readmes_commands_on_transformer_shapes_work(env, tmp_path):
    type_in(filter(on_transformer_shapes, COMMANDS), tmp_path, env)
    for name, more in (("hopper", set()), ("compare-sm90", {"cublas"})):
        results = read_run(next(tmp_path.glob(f"reports/{name}-*"))).results
        ran = set(results.loc[results["status"] == "ok", "backend"].str.partition("-")[0])
        assert ran == {"kernel", "torch", "paddle"} | more


def test_the_readme_shows_the_real_sample(tmp_path):
    shown = re.search(r"\$ parity compare --arch sm90\n(.*?)```", README, re.DOTALL)[1]
    output = call("report", ROOT / "reports/sample", "--out", tmp_path)
    for excerpt in shown.split("...\n"):
        assert " ".join(excerpt.split()) in output
