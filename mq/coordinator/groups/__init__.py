"""Consumer groups, without I/O: who is in them, who owns each partition, and how far it is read.

Start with `coordinator.py`, which dispatches each request.
"""
