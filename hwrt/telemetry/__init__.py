"""Spans and metrics for OpenTelemetry, which is imported only if the application or the config uses it."""
