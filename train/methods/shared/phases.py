"""Methods whose paper trains twice. Here the two phases share one run's steps."""

from pydantic import Field

from modekit.train.config.settings import Options
from modekit.train.engine.method import Losses


class PhaseOptions(Options):
    first_phase: float = Field(
        default=0.3, ge=0, lt=1, description="the part of the run that prepares the second phase"
    )


def with_zeros(losses: Losses, *names: str) -> Losses:
    """Every step logs the same names, so those of the other phase are 0."""
    return losses | dict.fromkeys(names, losses["loss"].new_zeros(()))
