"""Logs, traces and latency histograms. Only `otel` imports OpenTelemetry, and only when it is asked for."""
