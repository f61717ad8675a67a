"""A process that starts as a service does, and makes a few spans and one measurement."""

import os
import subprocess
import sys

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PROGRAM = f"""
import sys, structlog
import splitfire.services.gateway.main
from splitfire.config import Security
from splitfire.process.lifecycle import run_service
from splitfire.telemetry import histograms, tracing

async def main(stopping):
    for _ in range(int(sys.argv[1])):
        span = tracing.tracer.start_span("work", tracing.caller_context("00-{TRACE_ID}-00f067aa0ba902b7-01"))
        tracing.end_span(span)
    histograms.DURATION.observe(1, {{}})
    with tracing.use_span(span):
        structlog.get_logger().info("done")
    if otel := sys.modules.get("splitfire.telemetry.otel"):
        otel._FLUSH_S = float(sys.argv[2])

run_service("gateway", main, Security())
print(any(name.startswith("opentelemetry.sdk") for name in sys.modules))
"""


def run_with(variables, spans=1, flush_s=60, stdout=subprocess.PIPE):
    command = [sys.executable, "-P", "-c", PROGRAM, str(spans), str(flush_s)]
    return subprocess.run(
        command, env=os.environ | variables, stdout=stdout, stderr=subprocess.PIPE, text=True, check=True, timeout=60
    )
