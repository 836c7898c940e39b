"""What a safety filter or an agent answers."""

from typing import Any, NamedTuple

__all__ = ["Step"]


class Step(NamedTuple):
    """One decision. For many states, each field has a row for each.

    Attributes:
        control: within the actuator limits, always.
        status: "ok" if the constraints hold now and can be kept for ever after this control.
            Otherwise "infeasible", and the control is the one that violates them least.
            A loop with an observer may also say "missing", "lost", "outside" or "ended"; see
            docs/predictive.md.
        margin: how near the system comes to a constraint if a backup takes over after this
            control, in that constraint's units. It is negative just when the status is infeasible.
    """

    control: Any
    status: Any
    margin: Any
