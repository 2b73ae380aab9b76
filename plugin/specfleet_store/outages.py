"""Recognises the failures of a download that may pass, whichever HTTP library has raised them."""

from collections.abc import Iterator
from http import HTTPStatus

_NETWORK_ERRORS = {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError", "XetDownloadError"}
"""They are matched by name, because the hub client's releases differ in which HTTP library they raise them from."""
_BROKEN_TRANSFERS = ("CAS service error", "CAS Client Error", "Consistency check failed")
"""The words of the failed transfers that have no error class of their own."""


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and what led to it. A context that `from None` hides counts, since httpcore hides TLS errors."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_outage(status: int) -> bool:
    """Whether the same request may yet get another HTTP status."""
    return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def is_broken_hub_transfer(error: BaseException) -> bool:
    """Whether an error of the hub's client says that the network has failed."""
    class_names = {kind.__name__ for kind in type(error).__mro__}
    return bool(class_names & _NETWORK_ERRORS) or any(words in str(error) for words in _BROKEN_TRANSFERS)
