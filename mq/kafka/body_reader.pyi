from typing import final

from typing_extensions import Buffer

@final
class BodyReader:
    def __init__(self, body: Buffer) -> None:
        """The body must be writable, since the batches in it are stamped where they lie."""
