"""A resource learns a draft on the local cluster, and the result is compared with the stock draft.

python -m benchmarks.learning TRAFFIC.jsonl --others PROMPTS.jsonl --out build/learning
"""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from benchmarks import command, machine
from benchmarks.learning.compare import compare, load_engines, plain_texts
from benchmarks.learning.fleet import Plan, run_fleet
from benchmarks.learning.plot import learning_curve
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import Prompt, read_prompts
from specfleet_cli.cluster.paths import ClusterError
from specfleet_engine.checkpoint.hub import fetch


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traffic", type=Path, help="a prompt file; its last prompts are kept from the fleet")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the plot, the history and the draft")
    parser.add_argument("--others", type=Path, help="a prompt file with groups, on which the draft is not trained")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--remove-layers", type=int, nargs="+", default=[], help="damages the draft first")
    parser.add_argument("--learned", help="a draft that is already learned, so that no fleet runs")
    parser.add_argument("--round-tokens", type=command.count, help="by default, the resource's own default")
    parser.add_argument("--promotions", type=command.count, default=1, help="how many to wait for")
    parser.add_argument("--minutes", type=float, default=45, help="the longest wait")
    parser.add_argument("--seconds-after", type=float, default=150, help="traffic after the last promotion")
    parser.add_argument("--clients", type=command.count, default=4)
    parser.add_argument("--max-tokens", type=command.count, default=80)
    parser.add_argument("--unseen", type=command.count, default=80, help="the prompts that are compared")
    parser.add_argument("--history", type=command.count, default=48, help="the replies that lookup has seen before")
    parser.add_argument("--per-group", type=command.count, default=3)
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    prompts = read_prompts(args.traffic)
    unseen = prompts[-args.unseen :]
    traffic = [prompt for prompt in prompts[: -args.unseen] if prompt not in unseen]
    if not traffic:
        raise BenchError(f"{args.traffic} needs more than the {args.unseen} prompts of --unseen")
    groups: dict[str, list[Prompt]] = defaultdict(list, {"unseen questions": unseen})
    for prompt in read_prompts(args.others) if args.others else ():
        if len(groups[prompt.group or "others"]) < args.per_group:
            groups[prompt.group or "others"].append(prompt)
    out = args.out.resolve()
    out.mkdir(parents=True)
    draft = _without_layers(args.draft, args.remove_layers, out / "damaged") if args.remove_layers else args.draft
    print(f"{machine.describe()}; {args.model} with {args.draft}, less the layers {args.remove_layers}", flush=True)

    learned, served = (args.learned, []) if args.learned else _learn(args, draft, traffic, out)
    engines = load_engines(args.model, [draft, learned])
    # The fleet's last replies are those of the trial and of the learned draft.
    served = served[-args.history :]
    history = [traffic[index] for index, _ in served] or traffic[: args.history]
    plain, _ = (plain_texts(llm, history, args.max_tokens) for llm in engines)
    if served:
        same = sum(text == expected for (_, text), expected in zip(served, plain, strict=True))
        print(f"{same} of the fleet's last {len(served)} replies are plain decoding's", flush=True)
    print(compare(engines, groups, args.max_tokens))


def _learn(args: argparse.Namespace, draft: str, traffic: list[Prompt], out: Path) -> tuple[str, list[tuple[int, str]]]:
    """Runs the fleet. Returns the learned draft's folder, and the fleet's replies."""
    learning: dict[str, object] = {"store": {"claimName": "drafts"}}
    if args.round_tokens:
        learning["roundTokens"] = args.round_tokens
    spec = {
        "target": {"model": args.model, "dtype": "bfloat16", "maxModelLen": 4096},
        "draft": {"model": draft, "learning": learning},
        "device": "cpu",
    }
    plan = Plan(
        spec=spec,
        prompts=traffic,
        max_tokens=args.max_tokens,
        clients=args.clients,
        promotions=args.promotions,
        limit_s=60 * args.minutes,
        after_s=args.seconds_after,
    )
    try:
        history, learned = run_fleet(plan, out)
    except ClusterError as error:
        raise BenchError(str(error)) from error
    (out / "history.json").write_text(json.dumps(asdict(history)))
    (out / "learning.svg").write_text(learning_curve(history))
    print(f"{len(history.replies)} requests were answered, and {len(history.failures)} failed", flush=True)
    if learned is None:
        raise BenchError(f"no draft was promoted in {args.minutes:g} minutes")
    return str(learned), history.replies


def _without_layers(draft: str, layers: list[int], folder: Path) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = fetch(draft)
    model = AutoModelForCausalLM.from_pretrained(source)
    for index in sorted(set(layers), reverse=True):
        del model.model.layers[index]
    model.config.num_hidden_layers = len(model.model.layers)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    command.run(main)
