"""Logs, traces and latency histograms. OpenTelemetry is imported only when it is needed."""
