"""A check on failed downloads."""

import pytest

from specfleet_store.weights.errors import FetchError, Outage


def lasting(fetch, url):
    """Returns the message of the fetch's failure, which must be no outage."""
    with pytest.raises(FetchError) as failure:
        fetch(url)
    assert not isinstance(failure.value, Outage)
    return str(failure.value)
