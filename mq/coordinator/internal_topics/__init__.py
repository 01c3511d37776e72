"""Keeps a part of the coordinator's state in a replicated, compacted topic, without I/O.

A `StateLog` writes and replays the topic through a `LeaderRequests`. A `Gate` holds clients'
requests until the replay is over, and their replies until what they show is durable.
"""

from mq.coordinator.internal_topics.service import Gate
from mq.coordinator.internal_topics.state_log import StateLog
from mq.coordinator.leader_requests import LeaderRequests

__all__ = ["Gate", "LeaderRequests", "StateLog"]
