"""Steps real vLLM engines under changing policies, and writes down what happened. It runs in vLLM's environment.

`drive_engine.py [--as-gpu] SCENARIO.json...` writes SCENARIO.report beside each. `scenarios.py` describes the input.
"""

import json
import multiprocessing
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import vllm
import vllm.v1.worker.cpu_worker  # once for all scenarios
from vllm.sampling_params import StructuredOutputsParams

from specfleet_vllm.channel import Channel
from specfleet_vllm.engine_setup import set_up
from specfleet_vllm.policy import Mode, Policy


def start(scenario, options):
    args = Namespace(
        speculative_config=scenario["speculation"],
        max_num_seqs=scenario["options"].get("max_num_seqs", 8),
        data_parallel_size=1,
        scheduler_cls=None,
        worker_extension_cls=None,
    )
    setup = set_up(args, Policy(), Path(vllm.__file__).parent)
    assert setup.fixed_because is None, setup.fixed_because
    small = {"block_size": 32, "max_model_len": 160, "max_num_batched_tokens": 128, "kv_cache_memory_bytes": 8 << 20}
    options = small | options | scenario["options"] | vars(args)
    return vllm.LLM(scenario["target"], dtype="float32", enforce_eager=True, **options).llm_engine


def add_request(engine, name, request):
    sampling = vllm.SamplingParams(
        max_tokens=request["reply_tokens"],
        ignore_eos=True,
        detokenize=False,
        structured_outputs=request["regex"] and StructuredOutputsParams(regex=request["regex"]),
        **{"temperature": 0} | request["sampling"],
    )
    engine.add_request(name, {"prompt_token_ids": request["prompt"]}, sampling, trace_headers=request["tenant"] or None)


def watch_passes(worker):
    """Lists the draft's forward passes, by a hook of torch's that the plugin knows nothing of."""
    runner = worker.model_runner
    draft = getattr(runner, "speculator", None) or runner.drafter
    passes = []
    if hasattr(draft, "model"):
        draft.model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    return passes


def watch_drafts(scheduler):
    """Lists each verified draft: its request, the position of its first token, its length and its accepted tokens."""
    drafts = []
    update = scheduler.update_from_output

    def record_and_update(step, output):
        for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            length = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            if length and tokens and request_id in scheduler.requests:
                name = request_id.partition("-")[0]  # vLLM adds a random suffix
                drafts.append([name, scheduler.requests[request_id].num_tokens, length, len(tokens) - 1])
        return update(step, output)

    scheduler.update_from_output = record_and_update
    return drafts


def watch_batches(scheduler):
    """Lists, for each step that is not empty, the tokens of each request and which requests had arrived."""
    batches = []
    schedule = scheduler.schedule

    def schedule_and_record(*arguments):
        step = schedule(*arguments)
        tokens = {request_id.partition("-")[0]: count for request_id, count in step.num_scheduled_tokens.items()}
        if tokens:
            batches.append({"tokens": tokens, "arrived": [each.partition("-")[0] for each in scheduler.requests]})
        return step

    scheduler.schedule = schedule_and_record
    return batches


def drive(path, options):
    scenario = json.loads(path.read_text())
    channel = Channel.create(Policy(k=0))
    engine = start(scenario, options)
    scheduler = engine.engine_core.engine_core.scheduler
    [passes] = engine.collective_rpc(watch_passes)
    drafts = watch_drafts(scheduler)
    batches = watch_batches(scheduler)
    arrivals = dict(scenario["requests"])
    replies = {}
    steps = []
    while arrivals or engine.has_unfinished_requests():
        k = scenario["ks"][len(steps) % len(scenario["ks"])]
        channel.write_policy(Policy(Mode.FIXED, k))
        for name in [name for name, request in arrivals.items() if request["step"] == len(steps)]:
            add_request(engine, name, arrivals.pop(name))
        passes.clear()
        replies |= {output.request_id: list(output.outputs[0].token_ids) for output in engine.step()}
        preemptions = max((request.num_preemptions for request in scheduler.requests.values()), default=0)
        steps.append({"k": k, "draft_passes": len(passes), "preemptions": preemptions})
    [runner] = engine.collective_rpc(lambda worker: type(worker.model_runner))
    report = {
        "version": vllm.__version__,
        "classes": [f"{each.__module__}.{each.__name__}" for each in type(scheduler).__mro__ + runner.__mro__],
        "steps": steps,
        "batches": batches,
        "drafts": drafts,
        "stats": asdict(channel.read_stats()),
        "replies": replies,
    }
    path.with_suffix(".report").write_text(json.dumps(report))


def main(arguments):
    options = {}
    if arguments[0] == "--as-gpu":
        import gpu_stand_ins

        gpu_stand_ins.install()
        options = gpu_stand_ins.OPTIONS
        arguments = arguments[1:]
    for path in arguments:
        process = multiprocessing.get_context("fork").Process(target=drive, args=(Path(path), options))
        process.start()
        process.join()


if __name__ == "__main__":
    main(sys.argv[1:])
