"""The leader and follower state machines."""
