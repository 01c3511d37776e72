"""A log whose node is stopped: reading around damage, judging it, and repairing it.

`StoredLog` reads a folder and changes nothing. `verify` says what is wrong with it and what a
repair would cost, and `repair` carries that out.
"""

from mq.log.offline.markers import LostMarker
from mq.log.offline.read_only import ReadOnlyDisk, ReplayedDisk
from mq.log.offline.repair import repair
from mq.log.offline.scanner import CorruptRange, ValidBatch
from mq.log.offline.stored import StoredLog, read_label
from mq.log.offline.verification import LogFinding, Severity, VerifyReport, finding_of, verify

__all__ = [
    "CorruptRange",
    "LogFinding",
    "LostMarker",
    "ReadOnlyDisk",
    "ReplayedDisk",
    "Severity",
    "StoredLog",
    "ValidBatch",
    "VerifyReport",
    "finding_of",
    "read_label",
    "repair",
    "verify",
]
