from typing import Self, final

from mq.transport.loop import Callback, Loop

@final
class CpuAlarm:
    def __new__(cls, loop: Loop, callback: Callback) -> Self: ...
    def set(self, cpu_seconds: float) -> None:
        """Call back once, when the process has used so much more. It replaces the last setting,
        and 0 only cancels that."""
