"""The error that `specfleet plan` prints without a traceback."""


class PlanError(Exception):
    """No plan can be made. The message names the cause and the remedy."""
