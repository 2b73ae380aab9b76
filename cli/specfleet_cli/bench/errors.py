"""The error that `specfleet bench` prints without a traceback."""


class BenchError(Exception):
    """A failure that the user can fix. Its text is all that is printed."""
