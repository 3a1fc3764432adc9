"""How every Lockstep process logs: on standard error, where Ray collects the lines for the driver."""

import io
import json
import logging
import socket
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, TextIO

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

_JSON_START = '{"time": '


class JsonFormatter(logging.Formatter):
    """One object on one line. A caller adds fields of its own with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "host": socket.gethostname(),
            "pid": record.process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}), default=str)


class JsonLines(io.TextIOBase):
    """Stands in for a standard stream, and makes an object of each line that Ray or a library prints."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unfinished = threading.local()  # `print` writes a line and its end separately.

    def write(self, text: str) -> int:
        *lines, self._unfinished.text = (getattr(self._unfinished, "text", "") + text).split("\n")
        for line in lines:
            if last_drawn := line.rstrip().rpartition("\r")[2]:  # A progress bar draws over itself.
                self._stream.write(_as_json(last_drawn) + "\n")
                self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def configure_logging(level: LogLevel = "info", log_format: LogFormat = "text") -> None:
    """Call this when a process starts, and again if its settings turn out to differ."""
    logger = logging.getLogger("lockstep")
    if not logger.handlers:
        # Serve may have pointed `sys.stderr` at a file of its own.
        logger.addHandler(logging.StreamHandler(sys.__stderr__))
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    logger.handlers[0].setFormatter(JsonFormatter() if log_format == "json" else text)
    logger.setLevel(level.upper())
    logger.propagate = False
    exporter = logging.getLogger("opentelemetry")  # It says when a collector cannot be reached.
    exporter.handlers, exporter.propagate = logger.handlers[:1], False
    exporter.setLevel(logging.ERROR if level == "error" else logging.WARNING)
    if log_format == "json" and sys.__stderr__ is not None and sys.stderr is sys.__stderr__:
        sys.stderr = JsonLines(sys.__stderr__)
        sys.excepthook = lambda *raised: logger.critical("the process met a bug", exc_info=raised)


def _as_json(line: str) -> str:
    if line.startswith(_JSON_START):  # Ray has brought it from another of our processes.
        with suppress(ValueError):  # Ray cuts a line in two if it reads that while it is being written.
            json.loads(line)
            return line
    return JsonFormatter().format(logging.makeLogRecord({"name": "output", "levelname": "WARNING", "msg": line}))
