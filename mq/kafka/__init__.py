"""The Kafka listener: a process that translates Kafka's requests into native ones.

`connections` reads a request, and `apis` finds its handler. The handler asks a shard or the
coordinator through the `broker`, and `error_codes` translates what goes wrong.
"""
