"""Greedy `generate` behind just enough of the OpenAI API to be timed. Requests that wait together form a batch."""

import argparse
import json
import queue
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from specfleet_engine.util import host

_GATHER_S = 0.01
"""How long a batch waits for more requests after its first."""


@dataclass
class Job:
    """One request, with the queue that carries its events from `generate` to its HTTP handler."""

    messages: list[dict[str, str]]
    max_tokens: int
    prompt_tokens: int = 0
    output_tokens: int = 0
    done: bool = False
    events: queue.Queue[dict[str, Any]] = field(default_factory=queue.Queue)


class Streamer(BaseStreamer):
    """Turns each step of a batched `generate` into an event for each job. The first call brings the prompt."""

    def __init__(self, jobs: list[Job], tokenizer: Any) -> None:
        self._jobs = jobs
        self._tokenizer = tokenizer
        self._past_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self._past_prompt:
            for job, tokens in zip(self._jobs, value.reshape(len(self._jobs), -1).tolist(), strict=True):
                if not job.done:
                    self._emit(job, tokens[: job.max_tokens - job.output_tokens])
        self._past_prompt = True

    def end(self) -> None:
        pass

    def _emit(self, job: Job, tokens: list[int]) -> None:
        """One event for each step, so that a reply that took one step is not timed as a stream."""
        stopped = self._tokenizer.eos_token_id in tokens
        if stopped:
            tokens = tokens[: tokens.index(self._tokenizer.eos_token_id) + 1]
        job.output_tokens += len(tokens)
        job.done = stopped or job.output_tokens == job.max_tokens
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        finish = None
        if job.done:
            finish = "stop" if stopped else "length"
        usage = {"prompt_tokens": job.prompt_tokens, "completion_tokens": job.output_tokens}
        job.events.put({"choices": [{"delta": {"content": text}, "finish_reason": finish}], "usage": usage})


class Server(ThreadingHTTPServer):
    request_queue_size = 1024
    waiting: queue.Queue[Job] = queue.Queue()


class Handler(BaseHTTPRequestHandler):
    """Answers every GET with the model list, which also serves as the health check, and every POST as a chat."""

    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._start("application/json")
        self.wfile.write(b'{"data": [{"id": "model"}]}')

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        job = Job(body["messages"], body["max_tokens"])
        Server.waiting.put(job)
        self._start("text/event-stream")
        while True:
            event = job.events.get()
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            if event["choices"][0]["finish_reason"]:
                return

    def _start(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()


def next_batch() -> list[Job]:
    jobs = [Server.waiting.get()]
    time.sleep(_GATHER_S)
    while not Server.waiting.empty():
        jobs.append(Server.waiting.get())
    return jobs


def generate(jobs: list[Job], tokenizer: Any, target: Any, *, draft: Any, lookup: int | None = None) -> None:
    chats = [job.messages for job in jobs]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    for job, mask in zip(jobs, inputs["attention_mask"], strict=True):
        job.prompt_tokens = int(mask.sum())
    target.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=max(job.max_tokens for job in jobs),
        eos_token_id=tokenizer.eos_token_id,
        assistant_model=draft,
        prompt_lookup_num_tokens=lookup,
        streamer=Streamer(jobs, tokenizer),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", help="for assisted generation, which takes one request at a time")
    parser.add_argument("--lookup", type=int, help="tokens to draft from the prompt, also for one request at a time")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()

    torch.set_num_threads(host.cores())
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    target = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    draft = AutoModelForCausalLM.from_pretrained(args.draft, dtype=args.dtype) if args.draft else None
    threading.Thread(target=Server(("127.0.0.1", args.port), Handler).serve_forever, daemon=True).start()
    while True:
        jobs = [Server.waiting.get()] if draft or args.lookup else next_batch()
        generate(jobs, tokenizer, target, draft=draft, lookup=args.lookup)


if __name__ == "__main__":
    main()
