from typing import final

from mq.transport.loop import Callback, Loop

@final
class TimeSlicer:
    def __init__(self, loop: Loop, slice_seconds: float) -> None: ...
    def admit(self, proceed: Callback) -> bool:
        """Whether a request may begin now. If not, `proceed` is called when one may.

        A connection passes the same object each time.
        """
