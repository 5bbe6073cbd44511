"""The settings for stopping a run, restarting its engines and serving its metrics."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from hsdump.common.options import DeadlineOptions, Options


class DriverOptions(DeadlineOptions):
    help_group = "Stopping and restarts"

    max_restarts: NonNegativeInt = 5
    """How often in a row an engine may die before the run gives it up."""
    grace: NonNegativeFloat = 20
    """Seconds that units in flight get to finish after Ctrl-C, SIGTERM or SIGUSR1."""


class MetricsOptions(Options):
    help_group = "Metrics"

    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Serve the whole job's progress for Prometheus on this port."""
    metrics_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address that the metrics are served on."""
