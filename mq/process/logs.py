"""A broker process's log on stderr: one line for each event, whatever the event contains."""

import json
import logging
import os
import re
import sys
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from types import TracebackType

logger = logging.getLogger(__name__)

_MAX_TEXT_CHARACTERS = 8000
_SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}

_BURST = 5
_WINDOW_SECONDS = 30.0
_MAX_KINDS = 1000
_NUMBERS = re.compile(r"\d+")


def configure_logging(level: str, form: str, node_id: int | None, role: str) -> None:
    """`form` is `text` or `json`. What Python would print by itself goes to the log as well."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormatter(form, node_id, role))
    handler.addFilter(_Repeats())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda it: _log_uncaught(it.exc_type, it.exc_value, it.exc_traceback)
    sys.unraisablehook = lambda it: _log_uncaught(it.exc_type, it.exc_value, it.exc_traceback)


def _log_uncaught(
    kind: type[BaseException], error: BaseException | None, trace: TracebackType | None
) -> None:
    if kind is not SystemExit:
        logger.critical("Uncaught %s.", kind.__name__, exc_info=(kind, error or kind(), trace))


@dataclass
class _RepeatWindow:
    began: float
    count: int = 0


class _Repeats(logging.Filter):
    """Lets a few warnings or errors of one kind through in each window, and counts the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._windows: dict[tuple[str, int, str], _RepeatWindow] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not logging.WARNING <= record.levelno <= logging.ERROR:
            return True
        # A kind is a template. A text that comes ready-made is told by what is not a number.
        text = record.getMessage() if record.msg == "%s" else str(record.msg)
        kind, left_out = (record.pathname, record.lineno, _NUMBERS.sub("", text[:200])), 0
        with self._lock:
            now = time.monotonic()
            window = self._windows.pop(kind, None) or _RepeatWindow(now)
            if now - window.began >= _WINDOW_SECONDS:
                left_out, window = window.count - _BURST, _RepeatWindow(now)
            count = window.count = window.count + 1
            self._windows[kind] = window
            if len(self._windows) > _MAX_KINDS:
                del self._windows[next(iter(self._windows))]
        if count == _BURST:
            _remark(record, f"More like this are left out for up to {_WINDOW_SECONDS:g} s.")
        elif left_out > 0:
            _remark(record, f"{left_out:,} like this were left out.")
        return count <= _BURST


def _remark(record: logging.LogRecord, text: str) -> None:
    record.msg, record.args = f"{record.getMessage()} ({text})", None


class _LineFormatter(logging.Formatter):
    def __init__(self, form: str, node_id: int | None, role: str) -> None:
        super().__init__()
        self._form = form
        self._node_id = node_id
        self._role = role
        self._to_journal = _stderr_is_the_journal()

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        stamp = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        texts = {"message": _shortened(record.getMessage())}
        if record.exc_info:
            texts["traceback"] = _shortened(self.formatException(record.exc_info))
        if self._form == "json":
            level = record.levelname.lower()
            line = json.dumps(
                {"time": stamp, "level": level, "node": self._node_id, "role": self._role} | texts
            )
        else:
            speaker = f"node {self._node_id or '-'} {self._role}"
            line = f"{stamp} {record.levelname} {speaker}: {_escaped(' '.join(texts.values()))}"
        if self._to_journal:
            return f"<{_SYSLOG_PRIORITIES.get(record.levelname, 6)}>{line}"
        return line


def _shortened(text: str) -> str:
    """Both ends stay, since a traceback's cause is its last line."""
    half, excess = _MAX_TEXT_CHARACTERS // 2, len(text) - _MAX_TEXT_CHARACTERS
    return f"{text[:half]} [{excess:,} characters cut] {text[-half:]}" if excess > 0 else text


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _stderr_is_the_journal() -> bool:
    """The journal takes a line's `<N>` for its priority, and removes it."""
    stream = os.environ.get("JOURNAL_STREAM")
    return bool(stream) and stream == "{0.st_dev}:{0.st_ino}".format(os.fstat(2))
