"""One node: its configuration and the supervision of its processes."""
