"""The process behind a node's client address."""
