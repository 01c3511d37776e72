"""Transactions, without I/O. One record in `__transactions` decides each, and the rest follows.

Start with `coordinator.py`, which dispatches each request. `lifecycle.py` has the states.
"""
