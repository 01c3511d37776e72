"""The kernel's files, on this machine or in a copy of another's. Any of them may be absent."""

import os
from dataclasses import dataclass
from pathlib import Path

from mq.machine.cpu_list import Cpus, parse_cpus

_MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class SystemFiles:
    root: Path = Path("/")

    @property
    def live(self) -> bool:
        return self.root == Path("/")

    def text(self, path: str) -> str:
        """Empty if the file cannot be read, as the speed of a link that is down cannot."""
        try:
            with (self.root / path).open("rb") as file:
                return os.fsdecode(file.read(_MAX_FILE_BYTES)).strip()
        except OSError:
            return ""

    def rows(self, path: str) -> list[list[str]]:
        return [line.split() for line in self.text(path).splitlines()]

    def number(self, path: str) -> int | None:
        """The kernel writes -1 or `max` where there is none."""
        text = self.text(path)
        return int(text) if text.isdecimal() else None

    def cpus(self, path: str) -> Cpus:
        try:
            return Cpus(parse_cpus(self.text(path)))
        except ValueError:
            return Cpus()

    def exists(self, path: str) -> bool:
        return os.path.exists(self.root / path)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.root / folder))
        except OSError:
            return []

    def numbered(self, folder: str, prefix: str = "") -> list[int]:
        """The N of each entry that is called `prefix` and N."""
        ends = (name[len(prefix) :] for name in self.names(folder) if name.startswith(prefix))
        return sorted(int(end) for end in ends if end.isdecimal())
