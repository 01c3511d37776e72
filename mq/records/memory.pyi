def scratch(size: int) -> memoryview:
    """Up to 32 MiB of writable memory from the pool, to which it returns with its last view.

    It is not zeroed and may hold other records, so send only the bytes that you wrote.
    """
