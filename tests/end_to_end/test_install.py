"""The package as a user gets it: built, and installed away from the checkout."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from llmproxy import plugins
from tests.support.programs import free_port, require
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
# The wheel is built and installed once, and pip needs a package index for that.
installs = pytest.mark.xdist_group("install")
pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built as on a machine with no compiler. `make test-compiled` tests the other kind."""
    folder = tmp_path_factory.mktemp("dist")
    environ = {**os.environ, "CC": "/no/such/compiler"}
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, env=environ)
    return next(folder.glob("*.whl"))


@pytest.fixture
def demo(wheel, tmp_path):
    """`llmproxy demo` with the required dependencies alone. What it prints is in `output`."""
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", wheel, env=environ)
    command = [python.with_name("llmproxy"), "demo", "--port", str(free_port())]
    with (tmp_path / "output").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=tmp_path, env=environ)
    yield process
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    process.wait()


@installs
async def test_the_installed_demo_answers_the_snippets_that_it_prints(demo, tmp_path):
    require("curl")
    output = tmp_path / "output"

    def snippets():
        assert demo.poll() is None, output.read_text()
        found = [
            re.search(rf"^{start}.*?\n\n", output.read_text(), re.DOTALL | re.MULTILINE)
            for start in ("curl ", "from openai ")
        ]
        return all(found) and [match[0] for match in found]

    curl, python = await eventually(snippets, timeout=120)
    replies = [run("sh", "-c", curl) for _ in range(2)]
    assert all(reply.startswith("HTTP/1.1 200") and '"choices"' in reply for reply in replies)
    assert len({re.search(r"(?i)X-LLMProxy-Endpoint: (\S+)", reply)[1] for reply in replies}) == 1
    assert len(run(sys.executable, "-c", python, cwd=tmp_path).split()) > 1

    demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 0
    assert "Traceback" not in output.read_text()


@installs
def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    files = [path for path in (ROOT / "llmproxy").rglob("*") if path.is_file()]
    wanted = {
        path.relative_to(ROOT).as_posix()
        for path in files
        if "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


@installs
def test_the_documented_git_line_works_with_the_pip_that_python_3_11_ships(tmp_path):
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    (line,) = set(re.findall(r'pip install "[^"]*git\+file:[^"]*"', pages))
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "llmproxy", clone / "llmproxy", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md"):
        shutil.copy(ROOT / name, clone)
    git = [require("git"), "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments)

    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "pip==23.2.1", env=environ
    )
    environ["PATH"] = f"{python.parent}{os.pathsep}{environ['PATH']}"
    environ["LLMPROXY_COMPILE"] = "0"
    # The test of the wheel installs the dependencies.
    run("sh", "-c", f"{line} --no-deps --no-compile", cwd=clone, env=environ)
    assert python.with_name("llmproxy").exists()


def test_no_class_that_plugins_see_is_compiled():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = config["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]["compile"]
    compiled = {f"llmproxy/{package}/{name}" for package, names in packages.items() for name in names}
    assert all((ROOT / f"{path}.py").exists() for path in compiled)
    public = {getattr(plugins, name).__module__.replace(".", "/") for name in plugins.__all__}
    assert compiled.isdisjoint(public)


def test_the_extra_all_holds_every_optional_runtime_dependency():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    optional = {need for name, needs in extras.items() if name not in ("all", "dev") for need in needs}
    assert set(extras["all"]) == optional
    assert not any(need.startswith("llmproxy") for needs in extras.values() for need in needs)


def test_the_constraints_pin_every_dependency_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[\w.]+( ; [^/]+)?", line)] == []
    pins = [line.partition(" ;")[0].split("==") for line in lines]
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    groups = config["build-system"]["requires"], project["dependencies"]
    for group in (*groups, *project["optional-dependencies"].values()):
        for need in map(Requirement, group):
            versions = [version for name, version in pins if name == canonicalize_name(need.name)]
            assert versions, f"{need} has no pin; run: make constraints UPGRADE="
            assert all(version in need.specifier for version in versions), f"{need} excludes its pin"
