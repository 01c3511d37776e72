"""Kafka's group APIs. The coordinator runs the groups: see `mq.protocol.classic_groups`."""
