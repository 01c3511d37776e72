"""Running a test in a process of its own, which is what making namespaces takes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.namespaces import obstacle
from tests.etcd import require_etcd

ROOT = Path(__file__).parents[2]


def python_command(*arguments):
    """For a Python that dies with the thread that starts it. Run it in `ROOT`."""
    return ["setpriv", "--pdeathsig=KILL", sys.executable, *map(str, arguments)]


def run_apart(*arguments):
    """Run Python with these arguments and return its output. It skips where namespaces are out."""
    require_etcd()
    if reason := obstacle():
        if os.environ.get("MQ_REQUIRE_ETCD") == "1" and os.geteuid() == 0:
            pytest.fail(f"MQ_REQUIRE_ETCD=1, but {reason}", pytrace=False)
        pytest.skip(reason)
    done = subprocess.run(python_command(*arguments), cwd=ROOT, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
