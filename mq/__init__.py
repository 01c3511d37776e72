"""A durable, replicated message queue."""
