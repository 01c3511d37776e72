from typing import final

@final
class Epoll:
    def fileno(self) -> int:
        """Readable while one of the set's descriptors is."""
    def register(self, fd: int) -> None: ...
    def unregister(self, fd: int) -> None: ...
    def ready_now(self) -> list[int]:
        """Up to 64 of the set's descriptors that are readable."""
    def close(self) -> None: ...
