"""The coordinator: decides who leads each partition, and serves groups and transactions.

`process.py` does the I/O around `core.py`, which runs `standby.py` and `active.py` in turn.
"""
