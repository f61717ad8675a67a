"""Logs, traces and latency histograms. OpenTelemetry's SDK is imported only if something is exported."""
