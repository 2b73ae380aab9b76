"""Generates for each JSON line of stdin, through the `LLM` class alone, so that it runs under any release."""

import json
import sys
import time

from specfleet_api.generation import Chat, Message
from specfleet_engine.llm import LLM


def main() -> None:
    llm = LLM(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        job = json.loads(line)
        prompts = [Chat((Message("user", each),)) if isinstance(each, str) else each for each in job.pop("prompts")]
        began = time.perf_counter()
        arrivals = [(time.perf_counter() - began, len(chunk.token_ids)) for chunk in llm.stream(prompts, **job)]
        tokens = sum(count for _, count in arrivals)
        after_first = (tokens - arrivals[0][1]) / (arrivals[-1][0] - arrivals[0][0])
        print(json.dumps({"whole": tokens / arrivals[-1][0], "after_first": after_first}), flush=True)


if __name__ == "__main__":
    main()
