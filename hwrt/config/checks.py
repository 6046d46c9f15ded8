"""The table of the config that says how closely runs are checked."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from hwrt.values.settings import AnyCase, Section, Size


class CheckSettings(Section):
    """The `[checks]` table."""

    assertions: Annotated[Literal["always", "sampled", "off"], AnyCase] = "sampled"
    """With "sampled", the assertions that are marked so run now and then, and the others on every run."""
    sample_share: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The share of a program's time that its sampled assertions may take."""
    on_budget_miss: Annotated[Literal["record", "warn", "raise"], AnyCase] = "record"
    """Every miss is recorded. A program warns at most once a minute."""
    shadow_rate: Annotated[float, Field(ge=0, le=1)] = 0.001
    """The share of runs of which some bricks are recomputed from their references, in the background."""
    max_bytes: Annotated[Size, Field(ge=0)] = ByteSize(64 << 20)
    """A brick whose inputs and outputs are larger is left out of samples and shadow checks."""
