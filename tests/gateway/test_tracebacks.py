"""A logged error shows where it happened, and nothing of a request."""

import asyncio
import logging

import pytest

from specfleet_gateway.telemetry.request_log import JsonFormatter
from specfleet_gateway.telemetry.tracebacks import withhold_logged_messages

PROMPT = "my private sentence"


@pytest.fixture(autouse=True)
def withholding():
    make_record = logging.getLogRecordFactory()
    withhold_logged_messages()
    yield
    logging.setLogRecordFactory(make_record)


async def read_prompt():
    try:
        int(PROMPT)
    except ValueError as error:
        raise ExceptionGroup("several", [KeyError(PROMPT), MemoryError("no room")]) from error


@pytest.mark.parametrize("formatter", [logging.Formatter(), JsonFormatter()])
async def test_the_error_of_a_forgotten_task_is_logged_without_the_prompt(caplog, formatter):
    task = asyncio.create_task(read_prompt())
    await asyncio.wait([task])
    del task
    lines = [formatter.format(record) for record in caplog.records]
    assert not any(PROMPT in line for line in lines)
    [line] = [line for line in lines if "read_prompt" in line]  # An earlier test's garbage may log too.
    assert all(part in line for part in ("in read_prompt", "ValueError", "KeyError", "MemoryError: no room"))
