"""Prometheus's own checker."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"


def promtool(*arguments, stdin=""):
    program = shutil.which("promtool") or shutil.which("promtool", path=Path(sys.executable).parent)
    if not program:
        reason = "promtool is not installed: run scripts/fetch-promtool .venv/bin"
        if os.environ.get("MQ_REQUIRE_PROMTOOL") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    done = subprocess.run(
        [program, *arguments], input=stdin, capture_output=True, text=True, cwd=DEPLOY
    )
    assert done.returncode == 0, done.stdout + done.stderr
