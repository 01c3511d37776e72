"""Transactions, without I/O. One record in `__transactions` decides each; the rest follows from it.

open ──decision durable──► markers to its partitions ─┬─► finished
                           offsets to `__offsets` ────┘
"""

from mq.coordinator.transactions.coordinator import TransactionalRequest, TransactionCoordinator

__all__ = ["TransactionCoordinator", "TransactionalRequest"]
