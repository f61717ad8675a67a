"""The four services. None imports another."""

import splitfire.telemetry.logs  # noqa: F401  # before anything else imports structlog, which would load rich
