"""Compiles every `.pyx` file under `mq/`. The rest of the build is in pyproject.toml."""

import os

from Cython.Build import cythonize
from setuptools import Extension, setup

CPUS = len(os.sched_getaffinity(0))

# Debugging information is a large part of the compiler's time, and profilers name functions without
# it. A build with sanitizers keeps line numbers for their reports.
DEBUG = "-g1" if "-fsanitize" in os.environ.get("CFLAGS", "") else "-g0"

if __name__ == "__main__":  # Cython's workers may import this file.
    setup(
        ext_modules=cythonize(
            Extension("*", ["mq/**/*.pyx"], extra_compile_args=["-O2", DEBUG, "-fno-plt", "-pipe"]),
            build_dir="build/cython",
            nthreads=CPUS,
            compiler_directives={
                "language_level": 3,
                "auto_pickle": False,
                "emit_code_comments": False,
            },
        ),
        options={"build_ext": {"parallel": CPUS}},
    )
