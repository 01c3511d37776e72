from collections.abc import Callable

def uninterrupted(function: Callable[[], object]) -> None:
    """Calls the function with signals blocked in this thread. They arrive when it returns."""
