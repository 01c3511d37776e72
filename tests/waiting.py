"""Waiting for a condition instead of sleeping."""

import time


def eventually(predicate, timeout=30.0, ignoring=(), interval=0.02):
    """Return the predicate's first true result. Exceptions in `ignoring` count as false."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            outcome = predicate()
        except ignoring as error:
            outcome = error
        else:
            if outcome:
                return outcome
        assert time.monotonic() < deadline, f"still {outcome!r} after {timeout:g} s"
        time.sleep(interval)
