"""What a check of the machine is given, and its result."""

from dataclasses import dataclass
from enum import StrEnum

from mq.machine.files import SystemFiles
from mq.machine.survey import Machine
from mq.node.config import NodeConfig
from mq.node.cores import CorePlan


@dataclass(frozen=True)
class Host:
    files: SystemFiles
    machine: Machine
    config: NodeConfig
    plan: CorePlan


class Severity(StrEnum):
    OK = "ok"
    NOTE = "note"
    """Worth knowing, and perhaps meant."""

    CHANGE = "change"


@dataclass(frozen=True)
class Write:
    path: str
    """Of a kernel file, from the root."""

    value: str


@dataclass(frozen=True)
class CheckResult:
    check: str
    verdict: Severity
    found: str
    reason: str | None = None
    remedy: str | None = None
    writes: tuple[Write, ...] = ()
    """The remedy, where a script can carry it out. Any other is left to the operator."""
