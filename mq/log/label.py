"""Keeping a folder's label up to date."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from mq.log import formats, layout
from mq.log.io.context import IoContext
from mq.log.io.disk import replace_file
from mq.log.io.threads import IoPool, JobResult
from mq.protocol.metadata import PartitionId, ReplicaLabel


class Label:
    def __init__(
        self,
        io: IoContext,
        id: PartitionId,
        folder: Path,
        text: ReplicaLabel,
        on_failure: Callable[[OSError], None],
    ) -> None:
        self._io = io
        self._id = id
        self._path = folder / layout.LABEL
        self._on_failure = on_failure
        self.text = text
        self.is_saved = False
        """True from the moment that a write is queued, unless it fails."""

    def save(self) -> None:
        if not self.is_saved:
            self.is_saved = True
            data = formats.LABEL.encode(self.text)
            job = partial(replace_file, self._io.disk, self._path, data)
            self._io.folder_jobs.add(self._id, job, self._saved, IoPool.RECOVERY)

    def _saved(self, finished: JobResult[None]) -> None:
        try:
            finished.result()
        except OSError as error:
            self.is_saved = False
            self._on_failure(error)
