"""The hardware and software that the figures were taken on."""

import os
import platform
import re
import subprocess
from pathlib import Path

import psutil
from msgspec import Struct


class Machine(Struct, frozen=True):
    processor: str
    cores: int
    virtual: bool
    memory_bytes: int
    file_system: str
    versions: dict[str, str]


def describe(directory: Path) -> Machine:
    """`directory` is where the brokers keep their data."""
    processors = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", processors, re.MULTILINE)
    kind, options = _output("findmnt", "-fno", "FSTYPE,OPTIONS", "-T", str(directory)).split()
    return Machine(
        processor=model[1] if model else platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        virtual="hypervisor" in processors,
        memory_bytes=psutil.virtual_memory().total,
        file_system=f"{kind} mounted with discard" if "discard" in options.split(",") else kind,
        versions={
            "mq": _output("git", "describe", "--always", "--dirty") or "outside git",
            "Linux": platform.release().partition("-")[0],
            platform.python_implementation(): platform.python_version(),
        },
    )


def _output(*command: str) -> str:
    here = Path(__file__).parent
    return subprocess.run(command, cwd=here, capture_output=True, text=True).stdout.strip()
