"""Helps to declare the structures that the C libraries take."""


def typed(kind: type, names: str) -> list[tuple[str, type]]:
    """Returns a `ctypes` structure's fields of one type."""
    return [(name, kind) for name in names.split()]
