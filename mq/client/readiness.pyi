def ready_now(epoll_fd: int) -> list[int]:
    """Up to 64 of the set's descriptors that are ready."""
