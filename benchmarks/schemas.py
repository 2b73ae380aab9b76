"""Replies that are held to schemas, with speculation and without: `python -m benchmarks.schemas TASKS`."""

import argparse
import json
import time
import uuid
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jsonschema

from benchmarks import machine
from benchmarks.figures import spread
from specfleet_api.generation import Chat, Message, Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import EngineSettings
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))


def decode(engine: Engine, policy: Policy, task: dict[str, Any]) -> tuple[str, float]:
    """The text, and the tokens a second after the first. A new salt keeps earlier replies from lookup."""
    engine.set_policy(policy)
    sampling = Sampling(0, max_tokens=1000, schema=json.dumps(task["schema"]))
    chat = Chat((Message("user", task["prompt"]),))
    engine.add(engine.prepare(Request("task", chat, sampling, cache_salt=uuid.uuid4().hex)))
    timed = []
    while engine.busy:
        timed += [(chunk, time.perf_counter()) for chunk in engine.step()]
    text = "".join(chunk.text for chunk, _ in timed)
    jsonschema.validate(json.loads(text), task["schema"])
    return text, (timed[-1][0].completion_tokens - 1) / (timed[-1][1] - timed[0][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="JSON Lines with `prompt` and `schema`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tasks = [json.loads(line) for line in options.tasks.read_text("utf-8-sig").splitlines() if line.strip()]
    settings = EngineSettings(TARGET, draft=DRAFT, max_model_len=2048, kv_size="1Gi")
    engine = load_engine(settings)
    means = []
    print(machine.describe(), flush=True)
    for _ in range(options.rounds):
        ratios = []
        for task in tasks:
            (plain, slow), (text, fast) = (decode(engine, p, task) for p in (Policy(Mode.DISABLED, 0), settings.policy))
            assert text == plain, "the texts differ"
            ratios.append(fast / slow)
            print(f"{task['prompt']:.30}: {len(text)} characters, {slow:.1f} and {fast:.1f} tokens/s", flush=True)
        means.append(geometric_mean(ratios))
    print(f"All are valid. Speed-up, as the geometric mean of the tasks: {spread(means)}")


if __name__ == "__main__":
    main()
