"""Real clusters on this machine, for tests: `Cluster`, and pytest's fixture `mq_cluster`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mq.testing.cluster import Cluster

__all__ = ["Cluster"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """It loads on first use, since every run of pytest imports this package."""
        if name != "Cluster":
            raise AttributeError(f"module 'mq.testing' has no attribute {name!r}")
        return import_module("mq.testing.cluster").Cluster

    def __dir__() -> list[str]:
        return __all__
