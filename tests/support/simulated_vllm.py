"""A simulation of vLLM's steps under the plugin's planner, on a clock of its own.

It keeps its own record of the draft's KV, block by block, and a draft fails wherever that has a gap.
"""

import itertools
import random
import sys
from dataclasses import dataclass

from specfleet_vllm.draft_cache import DraftCache
from specfleet_vllm.goodput import Drafter
from specfleet_vllm.planner import Planner
from specfleet_vllm.policy import Mode, Policy
from specfleet_vllm.step import RequestState

BLOCK = 16
ADAPTIVE = Policy()


@dataclass(frozen=True)
class Device:
    """A pass takes the longer of reading the weights and the arithmetic. The draft is `draft_share` of the target."""

    weights_s: float
    token_s: float
    draft_share: float
    launch_s: float

    def pass_s(self, tokens, share=1.0):
        return self.launch_s + share * (max(self.weights_s, tokens * self.token_s) + 0.2 * tokens * self.token_s)


CPU = Device(weights_s=0.28, token_s=0.025, draft_share=0.08, launch_s=0.012)
GPU = Device(weights_s=0.0055, token_s=0.00004, draft_share=0.1, launch_s=0.0003)


@dataclass
class Request:
    state: RequestState
    acceptance: float
    prompt_tokens: int
    prefix: str
    prefix_tokens: int
    computed: int
    output: int = 0
    drafts: int = 0
    drafts_are_sound: bool = False

    def owner(self, position):
        """Names the memory that holds a position: the shared prefix's, or its own."""
        return self.prefix if position < self.prefix_tokens else self.state.id


class SimulatedVllm:
    def __init__(self, device, drafter=Drafter.MODEL, *, largest_k=8, seed=0, noise=0.05, max_pass_tokens=1024):
        cache = DraftCache(block_size=BLOCK, max_blocks=4096, max_pass_tokens=max_pass_tokens)
        self.planner = Planner(drafter, largest_k, cache if drafter is Drafter.MODEL else None, graphs=device is GPU)
        self.device = device
        self.drafter = drafter
        self.noise = noise
        self.finds_ngrams = True
        self.chunk_tokens = sys.maxsize
        """The most of a prompt that one step reads."""
        self.random = random.Random(seed)
        self.ids = itertools.count()
        self.running = []
        self.cached_prefixes = set()
        self.draft_kv = set()
        self.lengths = []
        self.draft_s = 0
        self.seconds = 0
        self.unsound_drafts = 0

    def run(self, steps, *, requests, acceptance, policy=ADAPTIVE, prompt=20, prefix=0, reply=80):
        """Keeps so many requests running, and returns the tokens per simulated second."""
        self.lengths = []
        self.draft_s = 0
        del self.running[requests:]
        tokens = 0
        self.seconds = 0
        for _ in range(steps):
            while len(self.running) < requests:
                self._admit(acceptance, prompt, prefix, self.random.randint(reply // 2, reply * 3 // 2))
            step_tokens, step_s = self._step(policy)
            tokens += step_tokens
            self.seconds += step_s
        return tokens / self.seconds

    def serve(self, requests, *, clients, waves, policy):
        """Returns the simulated seconds for each (acceptance, prompt, reply). A wave ends before the next starts."""
        waiting = list(requests)
        seconds = 0
        while waiting or self.running:
            for _ in range(0 if waves and self.running else min(len(waiting), clients - len(self.running))):
                acceptance, prompt, reply = waiting.pop()
                self._admit(acceptance, prompt, 0, reply)
            seconds += self._step(policy)[1]
        return seconds

    def _admit(self, acceptance, prompt, prefix_tokens, reply):
        name = str(next(self.ids))
        prefix = f"prefix of {prefix_tokens}"
        cached = prefix_tokens if prefix in self.cached_prefixes else 0
        self.cached_prefixes.add(prefix)
        state = RequestState(name, reply, [], cached_tokens=cached, prefill_tokens=prefix_tokens + prompt - cached)
        request = Request(state, acceptance, prefix_tokens + prompt, prefix, prefix_tokens, computed=cached)
        self._hash_blocks(request)
        self.planner.admit(state)
        self.running.append(request)

    def _hash_blocks(self, request):
        hashes = request.state.block_hashes
        for block in range(len(hashes), (request.prompt_tokens + request.output) // BLOCK):
            hashes.append(f"{request.owner(block * BLOCK)}/{block}".encode())

    def _step(self, policy):
        for each in self.running:
            each.state.computed_tokens = each.computed
            pending = each.prompt_tokens + each.output - each.computed
            each.state.new_tokens = min(pending, self.chunk_tokens) + each.drafts
            each.state.output_tokens = each.output
            each.state.samples = pending <= self.chunk_tokens
        drafts = sum(each.drafts for each in self.running)
        step = self.planner.plan([each.state for each in self.running], policy, drafts_to_verify=drafts)
        self.lengths.append(step.length)
        target_tokens = sum(each.state.new_tokens for each in self.running)
        draft_s = self._draft(step, target_tokens)
        self.draft_s += draft_s
        seconds = (self.device.pass_s(target_tokens) + draft_s) * self.random.lognormvariate(0, self.noise)

        verified = {}
        tokens = sum(self._sample(each, step, verified) for each in self.running)
        self.planner.update(step, verified, work=step.work, seconds=seconds)
        for each in self.running:
            if each.output == each.state.max_tokens:
                self.planner.finish(each.state.id, each.output)
        self.running = [each for each in self.running if each.output < each.state.max_tokens]
        return tokens, seconds

    def _draft(self, step, target_tokens):
        """Does what a worker would, and returns its time."""
        if not step.draft_plan.run or self.drafter is Drafter.NGRAM:
            return 0
        passes = [target_tokens + len(self.running), *[len(self.running)] * (step.length - 1)]
        if step.draft_plan.catch_up:
            passes.append(sum(len(span) + 1 for span in step.draft_plan.catch_up.values()))
        for each in self.running:
            earlier = step.draft_plan.catch_up[each.state.id] if step.draft_plan.catch_up else ()
            present = range(each.computed, each.computed + each.state.new_tokens)
            self.draft_kv.update((each.owner(position), position) for position in (*earlier, *present))
        return sum(self.device.pass_s(tokens, self.device.draft_share) for tokens in passes)

    def _sample(self, request, step, verified):
        if not request.state.samples:
            request.computed += request.state.new_tokens
            return 0
        accepted = 0
        while accepted < request.drafts and request.drafts_are_sound and self.random.random() < request.acceptance:
            accepted += 1
        if request.drafts:
            verified[request.state.id] = (request.drafts, accepted)
        tokens = min(accepted + 1, request.state.max_tokens - request.output)
        request.output += tokens
        request.computed = request.prompt_tokens + request.output - 1
        self._hash_blocks(request)
        request.drafts = step.length if self.finds_ngrams and request.state.id not in step.undrafted else 0
        if request.drafts:
            held = ((request.owner(position), position) for position in range(request.computed))
            request.drafts_are_sound = self.drafter is Drafter.NGRAM or self.draft_kv.issuperset(held)
            self.unsound_drafts += not request.drafts_are_sound
        return tokens


def fixed_throughput(device, k, steps, **traffic):
    """Tokens per simulated second at a fixed K, where 0 is plain decoding."""
    policy = Policy(Mode.FIXED, k) if k else Policy(Mode.DISABLED, 0)
    return SimulatedVllm(device, noise=0).run(steps, policy=policy, **traffic)
