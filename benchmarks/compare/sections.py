"""The schedule of each section: which contender runs when.

Each round takes the next prompts, the same for all, and reverses the contenders' order, which cancels a steady drift.
"""

from argparse import Namespace
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from benchmarks.compare.contenders import LOOKUP, Capacity, Contender, Lineup
from benchmarks.compare.prompts import HeldOut
from benchmarks.compare.ratios import best_of_each_peer, close_to_best
from benchmarks.compare.results import ADAPTIVE, FIXED, PLAIN, RANDOM, SAMPLED, SCREENING
from benchmarks.compare.runner import Runner
from benchmarks.compare.servers import Launch
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import Quantization

_PLAIN = Policy(Mode.DISABLED, 0)
_DRAFT_ROOM_TOKENS = 16
"""The KV that a request needs beyond its own tokens, for a draft that is being verified."""


def single(runner: Runner, lineup: Lineup, prompts: HeldOut, args: Namespace) -> None:
    """Measures one request at a time. A short screening decides which of the peers' settings enter the rounds."""
    capacity = Capacity(1, lineup.context_tokens)
    runs = runner.section.runs
    rate = attrgetter("decode_rate")
    runner.measure_bandwidth()
    peers = lineup.peers(capacity)
    for peer in peers:
        runner.run(peer, SCREENING, prompts.for_screening(), max_tokens=args.screen_tokens)
    # Short replies to short prompts hardly show what lookup can do, so a peer's best setting with it goes on too.
    with_lookup = best_of_each_peer([run for run in runs if LOOKUP in run.contender], rate)
    fast = close_to_best(best_of_each_peer(runs, rate) | with_lookup, args.screen_keep)
    quickest = [run.contender for run in sorted(runs, key=attrgetter("ttft_s"))[:1]]

    launch = lineup.ours(capacity)
    adaptive = Policy(Mode.ADAPTIVE, args.max_k)
    ours = [
        Contender(ADAPTIVE, launch, policy=adaptive),
        Contender(PLAIN, launch, policy=_PLAIN),
    ]
    if lineup.quantization == Quantization.NONE:
        sampled = {"launch": _own_process(launch, SAMPLED), "temperature": args.temperature}
        ours += [replace(contender, name=contender.name + SAMPLED, **sampled) for contender in ours[::-1]]
    else:
        quickest = []
    for round_ in range(args.rounds):
        contenders = [peer for peer in peers if peer.name in fast + quickest] + ours
        runner.servers.keep_only(contender.launch for contender in contenders)
        # Turns are taken at every prompt, since a shared machine's speed changes from minute to minute.
        for turn, prompt in enumerate(prompts.one_of_each_group(round_), round_):
            for contender in _running_order(contenders, turn):
                only_first_token = contender.peer and contender.name not in fast
                runner.run(contender, round_, [prompt], max_tokens=1 if only_first_token else args.tokens)
        runner.measure_bandwidth()
        if round_ == 0:
            fast = close_to_best(best_of_each_peer([run for run in runs if run.round == 0], rate), args.keep)


def crowd(runner: Runner, lineup: Lineup, prompts: HeldOut, args: Namespace) -> None:
    """Measures many requests at once, against the peers."""
    capacity = _capacity(args.crowd, args.short_tokens + args.crowd_tokens)
    supply = prompts.short(args.short_tokens)
    ours = Contender(ADAPTIVE, lineup.ours(capacity), policy=Policy(Mode.ADAPTIVE, args.max_k))
    contenders = [*lineup.peers(capacity), ours]
    for round_ in range(args.rounds):
        runner.servers.keep_only(contender.launch for contender in contenders)
        batch = list(islice(supply, args.crowd))
        for contender in _running_order(contenders, round_):
            runner.run(contender, round_, batch, max_tokens=args.crowd_tokens, concurrency=args.crowd)
        if round_ == 0:
            fast = close_to_best(best_of_each_peer(runner.section.runs, attrgetter("throughput")), args.keep)
            contenders = [contender for contender in contenders if contender is ours or contender.name in fast]


def load(runner: Runner, lineup: Lineup, prompts: HeldOut, args: Namespace) -> None:
    """Compares adaptive K with plain decoding and fixed K at each load, with a good draft and a random one."""
    capacity = _capacity(max(args.levels), args.short_tokens + args.load_tokens)
    good = lineup.ours(capacity)
    random = lineup.ours(capacity, random_draft=True)
    fixed = Policy(Mode.FIXED, args.k)
    adaptive = Policy(Mode.ADAPTIVE, args.max_k)
    runner.servers.keep_only([good, random])
    for level in args.levels:
        supply = prompts.short(args.short_tokens)
        # Each adaptive run has its two baselines for neighbours.
        contenders = [
            Contender(FIXED, _own_process(good, " fixed"), policy=fixed),
            Contender(ADAPTIVE, good, policy=adaptive),
            Contender(PLAIN, good, policy=_PLAIN),
            Contender(ADAPTIVE + RANDOM, random, policy=adaptive),
            Contender(FIXED + RANDOM, _own_process(random, " fixed"), policy=fixed),
        ]
        for round_ in range(args.load_rounds):
            batch = list(islice(supply, max(level, args.least_requests)))
            for contender in _running_order(contenders, round_):
                runner.run(contender, round_, batch, max_tokens=args.load_tokens, concurrency=level)
            if round_ == 0:
                first = {run.contender: run.throughput for run in runner.section.runs if run.concurrency == level}
                floor = args.keep * first[PLAIN]
                contenders = [
                    contender for contender in contenders if contender.policy != fixed or first[contender.name] >= floor
                ]


def _own_process(launch: Launch, suffix: str) -> Launch:
    """Gives a launch its own process, so that no run inherits acceptance measured on the same prompts."""
    return replace(launch, name=launch.name + suffix)


def _running_order(contenders: list[Contender], round_: int) -> list[Contender]:
    return contenders[::-1] if round_ % 2 else contenders


def _capacity(requests: int, tokens_each: int) -> Capacity:
    return Capacity(requests, whole_blocks(tokens_each))


def whole_blocks(tokens: int) -> int:
    """Adds room for a draft, and rounds up to vLLM's blocks of 128 tokens."""
    return -(-(tokens + _DRAFT_ROOM_TOKENS) // 128) * 128


SECTIONS = {"single": single, "crowd": crowd, "load": load, "int8": single, "int4": single}
