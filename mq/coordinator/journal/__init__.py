"""Keeps a part of the coordinator's state in a replicated, compacted topic, without I/O.

A `StateLog` writes and replays the topic through a `LeaderRequests`. A `Gate` holds clients'
requests until the replay is over, and their replies until what they show is durable.
"""

from mq.coordinator.journal.courier import LeaderRequests
from mq.coordinator.journal.gate import Gate
from mq.coordinator.journal.journal import StateLog

__all__ = ["Gate", "LeaderRequests", "StateLog"]
