"""Compiles every `.pyx` file under `mq/`. The rest of the build is in pyproject.toml."""

import os

from Cython.Build import cythonize
from setuptools import Extension, setup

setup(
    ext_modules=cythonize(
        # -g1 keeps line numbers for profilers and sanitizers, and compiles faster than -g.
        Extension("*", ["mq/**/*.pyx"], extra_compile_args=["-O2", "-g1"]),
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
