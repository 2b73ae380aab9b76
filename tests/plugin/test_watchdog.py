"""The watchdog, on an engine that stands in for vLLM's. test_vllm_server.py freezes a real one."""

import asyncio

from specfleet_vllm.watchdog import until_stuck


async def test_only_a_question_that_gets_no_answer_counts_as_stuck():
    replies = ["stuck", *["answer", "error"] * 50]

    async def ask():
        reply = replies.pop()
        if reply == "error":
            raise RuntimeError("the engine has died, which vLLM notices by itself")
        if reply == "stuck":
            await asyncio.Future()

    await until_stuck(ask, limit_s=0)
    assert not replies
