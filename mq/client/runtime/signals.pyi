from collections.abc import Callable

def uninterrupted(function: Callable[[], object]) -> None:
    """Calls the function with signals blocked in this thread, and the garbage collector paused."""

def block_signals() -> None:
    """For the rest of this thread's life."""
