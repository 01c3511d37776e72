"""The process behind a node's metrics address. It is a client of its own node, like any other."""
