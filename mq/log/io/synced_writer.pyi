class SyncedWriter:
    """A thread of its own calls `serve`, and the loop calls the rest."""

    def __init__(self, eventfd: int) -> None:
        """It is signalled when a write ends."""

    def start(self, fd: int, data: memoryview, position: int) -> None:
        """The descriptor must have `O_DSYNC`, and the last write's result must have been taken."""

    def take_result(self) -> int | None:
        """The write's `errno`, or 0. `None` unless one has ended since the last call."""

    def stop(self) -> None: ...
    def serve(self) -> None: ...
