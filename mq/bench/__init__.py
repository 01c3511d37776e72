"""The load generator: `run(Settings(...))` gives a `Report`. It uses the public SDK only."""

from mq.bench.report import Report, Status
from mq.bench.runner import run
from mq.bench.settings import Fault, Settings, Values, Workload

__all__ = ["Fault", "Report", "Settings", "Status", "Values", "Workload", "run"]
