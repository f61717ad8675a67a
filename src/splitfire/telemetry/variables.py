"""Cleans the OTEL_* variables before the SDK reads them.

The specification says that a bad value is ignored with a warning, that an empty one is unset, and that the values of an
enum may be in any letter case. The Python SDK raises instead, for some of them even while it is imported.
"""

import logging
import os
import re

import structlog

log = structlog.get_logger()

GRPC, HTTP, CONSOLE, OTLP = "grpc", "http/protobuf", "console", "otlp"

_OTLP = r"EXPORTER_OTLP_(TRACES_|METRICS_)?"
_POSITIVE = r"[1-9][0-9]{0,8}"
_RULES = [  # the names after OTEL_, the values that they take, and those values in words
    (r"\w+_LIMIT", r"[0-9]{1,9}", "a whole number"),
    (r"BSP_SCHEDULE_DELAY", r"[0-9]{1,9}", "a whole number"),
    (r"BSP_\w+", _POSITIVE, "a whole number above 0"),
    (rf"METRIC_EXPORT_\w+|{_OTLP}TIMEOUT", r"(?=.*[1-9])[0-9]{1,9}(\.[0-9]+)?", "a number above 0"),
    (rf"{_OTLP}PROTOCOL", f"{GRPC}|{HTTP}", f"{GRPC} or {HTTP}"),
    (rf"{_OTLP}COMPRESSION", "gzip|deflate|none", "gzip, deflate or none"),
    (rf"SDK_DISABLED|{_OTLP}INSECURE", "true|false", "true or false"),
    (r"METRICS_EXEMPLAR_FILTER", "trace_based|always_on|always_off", "trace_based, always_on or always_off"),
]
# Each would load a plug-in in place of a part that we choose ourselves.
_UNUSED = ("OTEL_PROPAGATORS", "OTEL_PYTHON_CONTEXT", "OTEL_PYTHON_TRACER_PROVIDER", "OTEL_PYTHON_METER_PROVIDER")
_QUEUE, _BATCH, _DEFAULT_QUEUE, _DEFAULT_BATCH = "OTEL_BSP_MAX_QUEUE_SIZE", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 2048, 512


def clean_variables() -> None:
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        if name not in _UNUSED and (value := _cleaned(name, os.environ[name].strip())):
            os.environ[name] = value
        else:
            del os.environ[name]
    queue = int(os.environ.get(_QUEUE, _DEFAULT_QUEUE))
    if int(os.environ.get(_BATCH, _DEFAULT_BATCH)) > queue:
        log.warning(f"{_BATCH} is lowered to {_QUEUE}", size=queue)
        os.environ[_BATCH] = str(queue)
    # The gRPC exporter refuses "none", and takes an absent variable to mean it.
    compression = os.environ.pop("OTEL_EXPORTER_OTLP_COMPRESSION", "none")
    for name in ("OTEL_EXPORTER_OTLP_TRACES_COMPRESSION", "OTEL_EXPORTER_OTLP_METRICS_COMPRESSION"):
        if os.environ.setdefault(name, compression) == "none":
            del os.environ[name]
    logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)


def _hide_header(record: logging.LogRecord) -> bool:
    """Rewords the SDK's warning about a malformed header, which would quote the collector's secret."""
    record.msg, record.args = "an entry of OTEL_EXPORTER_OTLP_HEADERS is ignored, since it is not name=value", ()
    return True


def _cleaned(name: str, value: str) -> str:
    """Returns the value for the SDK, which is empty if the variable is to be ignored."""
    if not value:
        return value
    if name in ("OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"):
        return _exporters(name, value)
    if name.endswith("_PROTOCOL") and value.lower() == "http/json":
        log.warning(f"{name} is http/json, which is not supported, so {HTTP} is used")
        return HTTP
    for names, values, wanted in _RULES:
        if re.fullmatch(f"OTEL_({names})", name):
            if re.fullmatch(values, value.lower()):
                return value.lower()
            log.warning(f"{name} is ignored, since it must be {wanted}", value=value)
            return ""
    return value


def _exporters(name: str, value: str) -> str:
    known = [OTLP, CONSOLE, "none", *(["prometheus"] if "METRICS" in name else [])]  # /metrics is always there
    listed = dict.fromkeys(value.lower().replace(",", " ").split())
    for exporter in listed:
        if exporter not in known:
            log.warning(f"an entry of {name} is ignored, since each must be one of {', '.join(known)}", value=exporter)
    return ",".join(exporter for exporter in listed if exporter in known)
