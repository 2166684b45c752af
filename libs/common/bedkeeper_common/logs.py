"""Structured logs: one JSON object a line on standard error, each with a fixed event name."""

import asyncio
import json
import logging
import sys
import traceback
from contextlib import suppress
from datetime import UTC, datetime

import orjson

_logger = logging.getLogger("bedkeeper")
# Set once the process's logs are this module's to write.
_service: str | None = None
_unwritten: list[dict[str, object]] = []


def info(event: str, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def call(**fields: object) -> None:
    """`info` for the line that every call writes. The logging module would take a tenth of a short call's time."""
    if _service is None:
        info("call", **fields)
        return
    if not _unwritten:
        asyncio.get_running_loop().call_soon(_write_calls)
    _unwritten.append(fields)


def _write_calls() -> None:
    """Write all call lines from one iteration of the event loop at once."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    head = {"time": now, "level": "info", "service": _service, "event": "call"}
    lines = b"".join([orjson.dumps(head | fields, option=orjson.OPT_APPEND_NEWLINE) for fields in _unwritten])
    _unwritten.clear()
    with suppress(OSError):  # As the logging module does with a full disk or a closed pipe.
        sys.stderr.buffer.write(lines)
        sys.stderr.buffer.flush()


def warning(event: str, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


def fault(event: str, error: BaseException, **fields: object) -> None:
    """Log where an unexpected error came from, without its text, which may quote a call's arguments."""
    stack = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    cause = {"error": type(error).__qualname__, "sqlstate": getattr(error, "sqlstate", None), "stack": stack}
    _logger.error(event, extra={"fields": fields | cause})


class _JsonLines(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "event": record.getMessage(),
        }
        return json.dumps(line | getattr(record, "fields", {"logger": record.name}))


def _is_worth_a_line(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a caller hangs up just as it is answered. Nothing is wrong, and the call has its line."""
    return not (record.name.startswith("grpc.") and str(record.msg).startswith("ExecuteBatchError raised in core"))


def configure(service: str) -> None:
    global _service
    _service = service
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(service))
    handler.addFilter(_is_worth_a_line)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(logging.INFO)
