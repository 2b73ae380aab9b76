class BenchError(Exception):
    """A failure that the user can mend. Its text is the whole report."""
