"""Shared-memory rings that carry messages between two processes."""
