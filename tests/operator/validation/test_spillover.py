"""The allow-list of the hosts that endpoints may spill over to."""

import pytest

from specfleet_operator.validation.spillover import is_allowed, parse_entry

ENTRIES = ["LLM.eu.example.com", "llm.us.example.com:8443", "*.lab.example.com:*", "[2001:db8::1]:8000"]


@pytest.mark.parametrize(
    "url",
    [
        "https://llm.eu.example.com",
        "https://llm.EU.example.com:443/",
        "https://llm.us.example.com:8443",
        "http://a.lab.example.com:1",
        "http://[2001:DB8:0::1]:8000",
    ],
)
def test_a_listed_host_and_port_is_allowed(url):
    assert is_allowed(url, ENTRIES)
    assert not is_allowed(url, [])


@pytest.mark.parametrize(
    "url",
    [
        "http://llm.eu.example.com",
        "https://llm.eu.example.com:8443",
        "https://llm.us.example.com",
        "https://llm.eu.example.com.other.test",
        "https://llm.eu.example.com@other.test",
        "https://user@llm.eu.example.com",
        "https://other.test/a.lab.example.com",
        "https://alab.example.com",
        "https://llm.eu.example.com:70000",
        "ftp://llm.eu.example.com",
        "http://[2001:db8::2]:8000",
        "http://[1.2]:8000",
    ],
)
def test_any_other_is_not(url):
    assert not is_allowed(url, ENTRIES)


@pytest.mark.parametrize("entry", ["https://llm.eu.example.com", "llm.eu.example.com/v1", "host:", "::1", ""])
def test_an_entry_that_is_no_host_is_an_error(entry):
    with pytest.raises(ValueError, match="HOST or HOST:PORT"):
        parse_entry(entry)
