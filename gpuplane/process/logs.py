"""Logs on standard error, as one JSON object a line or as text."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import Any

import msgspec

from gpuplane.process.options import LogFormat, LogLevel

# What every record has. Anything else came in through `extra`.
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        printable = {key: _text(value) if isinstance(value, str) else value for key, value in entry.items()}
        return msgspec.json.encode(printable, enc_hook=_text).decode()


def _text(value: object) -> str:
    """A path from the file system may hold surrogates, which JSON cannot."""
    return str(value).encode(errors="backslashreplace").decode()


def log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop reports a fatal error when a TLS handshake is cancelled, as it is on a stop or a timeout."""
    error, transport = context.get("exception"), context.get("transport")
    if isinstance(error, RuntimeError) and "handler is closed" in str(error) and transport:
        logging.getLogger("asyncio").debug("a closed connection was written to: %s", error)
    else:
        loop.default_exception_handler(context)


def set_up_logs(level: LogLevel, format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter()
        if format is LogFormat.JSON
        else logging.Formatter("%(asctime)s %(levelname)-7s %(name)s: %(message)s")
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
