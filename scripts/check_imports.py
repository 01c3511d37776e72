"""Runs import-linter on the source in the current folder, its Cython modules included.

import-linter reads only Python. So it gets a copy, in which each Cython module is its imports.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_IMPORT = re.compile(r"^(?:from \S+ )?c?import (?:\([^)]*\)|.*)", re.MULTILINE)


def main() -> int:
    with TemporaryDirectory() as copy:
        shutil.copy("pyproject.toml", copy)
        for package in "mq", "perf":
            ignored = shutil.ignore_patterns("__pycache__", "*.so", ".cache")
            shutil.copytree(package, Path(copy, package), ignore=ignored)
        for path in (*Path(copy).rglob("*.pyx"), *Path(copy).rglob("*.pxd")):
            with path.with_suffix(".py").open("a") as file:
                for statement in _IMPORT.findall(path.read_text()):
                    print(statement.replace("cimport", "import"), file=file)
        linter = Path(sys.executable).with_name("lint-imports")
        return subprocess.run([linter, "--no-cache"], cwd=copy).returncode


if __name__ == "__main__":
    sys.exit(main())
