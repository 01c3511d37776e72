"""Clients' sockets: bytes become calls and replies become bytes, within `mq.kafka.limits`."""
