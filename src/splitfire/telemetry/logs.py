"""One log format for our own lines, for libraries' and for warnings."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import get_current_span

from splitfire.errors import ConfigError
from splitfire.telemetry import tracing
from splitfire.telemetry.escapes import escape_controls, escape_line
from splitfire.telemetry.streams import flush_streams, guard_streams, report_drops_with


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Makes a package that is not yet loaded look uninstalled."""
    hide = package not in sys.modules
    if hide:
        sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules[package]


# structlog loads rich if it can, for tracebacks that we do not use. That is over half of its import time.
with _hidden("rich"):
    import structlog
    from structlog.typing import EventDict, Processor, WrappedLogger

_LEVELS = ("debug", "info", "warning", "error")
_FORMATS = ("console", "json")
_THROTTLE_S = 60.0


def configure_logging(service: str) -> None:
    """Logs to stderr. What is bound with `structlog.contextvars`, such as a request id, goes on every line."""
    guard_streams()
    level = logging.getLevelNamesMapping()[_choice("SPLITFIRE_LOG_LEVEL", _LEVELS, "info").upper()]
    as_json = _choice("SPLITFIRE_LOG_FORMAT", _FORMATS, "console") == "json"

    def add_service(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        event.setdefault("service", service)
        return event

    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        add_service,
        _add_trace_id,
        structlog.processors.TimeStamper(fmt="iso" if as_json else "%H:%M:%S", utc=as_json),
        *_renderers(as_json),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Logger(),
        cache_logger_on_first_use=True,
    )
    renderer = structlog.wrap_logger(structlog.ReturnLogger(), processors[1:], structlog.BoundLogger).bind()
    report_drops_with(lambda count: renderer.warning("log lines were dropped", count=count))

    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(_Throttle("opentelemetry"))
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *processors],
        )
    )
    # Libraries report routine events, such as each HTTP request, at the info level.
    library_level = level if level == logging.DEBUG else max(level, logging.WARNING)
    logging.basicConfig(handlers=[handler], level=library_level, force=True)
    logging.captureWarnings(True)


class _Logger:
    """Writes each line in one piece, so that processes that share a terminal do not interleave."""

    def __init__(self) -> None:
        self._file = sys.stderr

    def info(self, line: str) -> None:
        self._file.write(f"{line}\n")

    def error(self, line: str) -> None:
        """Waits briefly for the line to be written, since `os._exit` may follow."""
        self.info(line)
        flush_streams()

    debug = warning = info
    critical = exception = error


def describe_failure(error: BaseException) -> str:
    """Returns the error's traceback and type without its message, which may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}"


def _add_trace_id(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    """Adds the current trace's id. Code that serves many requests in one context passes `trace_id` itself."""
    if trace_id := event.pop("trace_id") if "trace_id" in event else tracing.trace_id(get_current_span()):
        event["trace_id"] = trace_id
    return event


class _Throttle(logging.Filter):
    """Lets one line a minute through from a library. An exporter reports each retry and each dropped span."""

    _quiet_until_s = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not super().filter(record):  # another library's
            return True
        if record.levelno < logging.WARNING or time.monotonic() < self._quiet_until_s:
            return False
        self._quiet_until_s = time.monotonic() + _THROTTLE_S
        return True


def _renderers(as_json: bool) -> list[Processor]:
    if as_json:
        return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    # A plain traceback shows no local variables, which may hold prompts.
    console = structlog.dev.ConsoleRenderer(colors=colors, exception_formatter=structlog.dev.plain_traceback)
    return [structlog.processors.format_exc_info, _escape_text, console]


def _escape_text(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    """Keeps callers' text from acting on a terminal. The renderer itself quotes a field that has a line feed."""
    fields = {key: escape_controls(value) if isinstance(value, str) else value for key, value in event.items()}
    return fields | {"event": escape_line(str(event.get("event", "")))}


def _choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable) or default
    if value.lower() not in choices:
        raise ConfigError(f"{variable} is {value!r}, but must be one of {', '.join(choices)}")
    return value.lower()
