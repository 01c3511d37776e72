"""Fetches Kafka into perf/.cache through Maven, and compiles the Java and C drivers there."""

import re
import shutil
import subprocess
import zlib
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from perf.cell import Failed
from perf.process import ROOT

CACHE = ROOT / "perf" / ".cache"
_JARS = CACHE / "jars"
_POM = Path(__file__).with_name("pom.xml")
_DRIVERS = ROOT / "perf" / "drivers"


def prepare_kafka() -> dict[str, str]:
    """Fetch what Kafka and its clients need, and return their versions by name."""
    return {
        "Java": _run(*java_program(), "--version").split()[1],
        "Kafka": _jar_version("kafka_2.13"),
        "confluent-kafka": version("confluent-kafka"),
    }


@cache
def java_program(*options: str, sources: Path = _DRIVERS) -> tuple[str, ...]:
    """The command to which a class and its arguments are added. It opens no JMX port.

    The class is one of the jars', or of the Java files in the folder `sources`.
    """
    files, classes = sorted(sources.glob("*.java")), CACHE / f"{sources.name}-classes"
    _rebuild(_JARS, [_POM], _fetch_jars)
    _rebuild(classes, [_POM, *files], partial(_compile, files))
    return (
        "java",
        "-XX:-UsePerfData",
        "-Djava.net.preferIPv4Stack=true",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        *options,
        f"--class-path={classes}:{_JARS}/*",
    )


def closed_loop_library() -> Path:
    source, library = _DRIVERS / "closed_loop.c", CACHE / "closed-loop" / "closed_loop.so"
    _rebuild(
        library.parent,
        [source],
        lambda _: _run("cc", "-O2", "-shared", "-fPIC", "-o", library, source),
    )
    return library


def _rebuild(folder: Path, sources: list[Path], build: Callable[[Path], object]) -> None:
    stamp = folder / f"made-from-{zlib.crc32(b''.join(map(Path.read_bytes, sources))):08x}"
    if not stamp.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder)
        stamp.touch()


def _fetch_jars(folder: Path) -> None:
    _run(
        "mvn", "-B", "-q", "-f", _POM, "dependency:copy-dependencies", f"-DoutputDirectory={folder}"
    )


def _compile(files: list[Path], folder: Path) -> None:
    _run("javac", "-proc:none", "-cp", f"{_JARS}/*", "-d", folder, *files)


def _jar_version(artifact: str) -> str:
    return re.sub(r".*-", "", next(_JARS.glob(f"{artifact}-*.jar")).stem)


def _run(*command: str | Path) -> str:
    if not shutil.which(command[0]):
        raise Failed(f"{command[0]} is missing. On Debian: apt install gcc default-jdk maven")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{command[0]} failed: {(done.stdout + done.stderr)[-1500:]}")
    return done.stdout
