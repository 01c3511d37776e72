"""`__offsets` and `__transactions`: creating them, and keeping state in them, without I/O."""
