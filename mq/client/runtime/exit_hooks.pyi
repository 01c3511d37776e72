def fail_at_exit() -> None:
    """If this process would end with status 0, have it end with 1, after Python's clean-up."""

def has_failed() -> bool:
    """Whether this process has called `fail_at_exit`."""

def sigterm_is_free() -> bool:
    """Whether the program neither ignores it nor has a handler, in Python or in native code."""

def defer_sigterm(eventfd: int, seconds: int) -> None:
    """Have SIGTERM write to the eventfd. A second one, due after `seconds`, kills."""
