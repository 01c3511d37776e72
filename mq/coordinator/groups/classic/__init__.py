"""Kafka's classic groups: the coordinator runs the rebalances, and a member assigns the work."""
