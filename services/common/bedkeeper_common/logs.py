"""Structured logs: one JSON object a line on standard error, each with a fixed event name."""

import json
import logging
import traceback
from datetime import UTC, datetime

_logger = logging.getLogger("bedkeeper")


def info(event: str, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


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


def configure(service: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(service))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(logging.INFO)
