"""The errors of `specfleet plan`, which it prints without a traceback."""


class PlanError(Exception):
    """No plan can be made. The message names the cause and the remedy."""


class CannotSize(Exception):
    """A model's files do not tell how large one part of it is. The plan goes on without that part, and says why."""
