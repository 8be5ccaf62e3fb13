"""The README's commands, run from a built wheel outside the checkout."""

import re
import shlex
import subprocess
import sys
import zipfile

import pytest
import warm
from program import ROOT, call

from parity import __version__, read_run

README = (ROOT / "README.md").read_text()
COMMANDS = re.findall(r"^parity (\w[^#\n]*)", README, re.MULTILINE)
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


def test_the_readmes_commands_work_in_order(installed, tmp_path):
    env = {"PYTHONPATH": str(installed), "CUDA_VISIBLE_DEVICES": ""}
    example = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    for name, source in {**SCRIPTS, "gemm.py": example}.items():
        (tmp_path / name).write_text(source)
    where = "import parity; print(parity.__file__)"
    with warm.serving(**env):
        python = warm.python("parity")
        assert str(installed) in subprocess.check_output(
            [python, "-c", where], text=True, cwd=tmp_path
        )
        subprocess.run([python, "-c", example], cwd=tmp_path, check=True)
        for command in dict.fromkeys(map(str.strip, COMMANDS)):
            words = shlex.split(re.sub(r"--seconds \d+", "--seconds 1", command))
            if "--repro" in words:  # Paddle's real faults on a CPU would decide the status
                words += ["--backends", "kernel"]
            if words[0] == "explain":  # test_docs.py runs its experiments, which are slow
                words += ["--budget", "0"]
            call(*words, cwd=tmp_path, env=env)
    for name, more in (("hopper", set()), ("compare-sm100", {"cublas"})):
        results = read_run(next(tmp_path.glob(f"reports/{name}-*"))).results
        ran = set(results.loc[results["status"] == "ok", "backend"].str.partition("-")[0])
        assert ran == {"kernel", "torch", "paddle"} | more


def test_the_readme_shows_the_real_sample(tmp_path):
    shown = re.search(r"\$ parity compare --arch sm90\n(.*?)```", README, re.DOTALL)[1]
    output = call("report", ROOT / "reports/sample", "--out", tmp_path)
    for excerpt in shown.split("...\n"):
        assert " ".join(excerpt.split()) in output
