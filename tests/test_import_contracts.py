"""The import contracts fail when they should. CI checks the real tree."""

import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT

PACKAGES = ["cli", "exporter", "monitor", "bench", "testing", "node"]


def lint_with(folder, imports, suffix=".py"):
    """Lint a copy of the source in which each new module imports what is given for it."""
    shutil.copy(ROOT / "pyproject.toml", folder)
    for package in "mq", "perf":
        ignored = shutil.ignore_patterns("__pycache__", "*.so", ".cache")
        shutil.copytree(ROOT / package, folder / package, ignore=ignored)
    for module, imported in imports:
        with (folder / f"{module.replace('.', '/')}{suffix}").open("a") as file:
            file.write(f"import {imported}\n")
    command = [sys.executable, ROOT / "scripts/check_imports.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_an_import_of_the_sdks_insides_is_refused(tmp_path):
    modules = ["perf.added", *(f"mq.{package}.added" for package in PACKAGES)]
    insides = ["mq.client.runtime.session", "mq.aio.driver"]
    allowed = ["mq.aio", "mq.client.tooling"]
    linted = lint_with(tmp_path, [(m, each) for m in modules for each in insides + allowed])
    assert linted.returncode == 1
    for module in modules:
        refused = [each for each in insides + allowed if f"{module} -> {each} " in linted.stdout]
        assert refused == insides


@pytest.mark.parametrize("suffix", [".py", ".pyx"])
def test_an_import_that_points_up_is_refused(tmp_path, suffix):
    linted = lint_with(tmp_path, [("mq.monitor.added", "mq.cli.output")], suffix)
    assert linted.returncode == 1
    assert "mq.monitor.added -> mq.cli.output" in linted.stdout
