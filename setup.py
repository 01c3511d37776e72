"""Compiles every `.pyx` file under `mq/`. The rest of the build is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CPUS = len(os.sched_getaffinity(0))


def compiler_flags():
    """`CFLAGS` may choose another level of optimization, or ask for debugging information. That is
    a large part of the compiler's time, and profilers name functions without it."""
    chosen = {flag[:2] for flag in os.environ.get("CFLAGS", "").split()}
    usual = [flag for flag in ("-O2", "-g0") if flag[:2] not in chosen]
    # GCC refuses such pointers from version 14 on, so no earlier compiler may let them in.
    return [*usual, "-fno-plt", "-pipe", "-Werror=incompatible-pointer-types"]


class CythonizingBuild(build_ext):
    """Cython runs here and not when this file is read, so that metadata and an sdist are quick."""

    def run(self):
        translated = cythonize(
            self.extensions,
            build_dir="build/cython",
            nthreads=CPUS,
            compiler_directives={
                "language_level": 3,
                "auto_pickle": False,
                "emit_code_comments": False,
            },
        )
        by_name = {each.name: each for each in translated}
        for extension in self.extensions:
            vars(extension).update(vars(by_name[extension.name]))
        super().run()


if __name__ == "__main__":  # Cython's workers may import this file.
    # The largest go first, so that the CPUs finish together.
    sources = sorted(Path("mq").rglob("*.pyx"), key=lambda path: (-path.stat().st_size, path))
    setup(
        ext_modules=[
            Extension(
                ".".join(source.with_suffix("").parts),
                [str(source)],
                extra_compile_args=compiler_flags(),
            )
            for source in sources
        ],
        cmdclass={"build_ext": CythonizingBuild},
        options={"build_ext": {"parallel": CPUS}},
    )
