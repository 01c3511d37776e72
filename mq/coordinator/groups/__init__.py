"""Consumer groups: who is in them, who owns each partition, and how far it has been read."""

from mq.coordinator.groups.coordinator import GroupCoordinator

__all__ = ["GroupCoordinator"]
