"""Converts to and from the messages of the gRPC service `Control`. A reader raises `ValueError` for a bad one."""

from collections.abc import Iterable

from specfleet_api.adapters import AdapterChoice, checked_choices
from specfleet_api.policy import Mode, Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import DraftChoice, DraftQuantization


def write_policy(policy: Policy) -> pb.Policy:
    return pb.Policy(
        mode=policy.mode.value,
        k=policy.k,
        probe=policy.probe,
        lookup=policy.lookup,
        time_per_output_token_s=policy.time_per_output_token_s,
        max_bits_per_byte=policy.max_bits_per_byte,
    )


def read_policy(message: pb.Policy) -> Policy:
    try:
        mode = Mode(message.mode.lower())
    except ValueError:
        raise ValueError(f"mode must be one of {', '.join(Mode)}, not {message.mode!r:.80}") from None
    lookup = message.lookup if message.HasField("lookup") else True
    return Policy(
        mode,
        message.k,
        probe=message.probe,
        lookup=lookup,
        time_per_output_token_s=message.time_per_output_token_s,
        max_bits_per_byte=message.max_bits_per_byte,
    )


def write_draft(draft: DraftChoice) -> pb.DraftChoice:
    return pb.DraftChoice(
        model=draft.model, revision=draft.revision or "", quantization=draft.quantization, learned=draft.learned
    )


def read_draft(message: pb.DraftChoice) -> DraftChoice:
    if not message.model:
        raise ValueError("model must name the draft")
    quantization = DraftQuantization(message.quantization.lower() or "auto")
    return DraftChoice(message.model, message.revision or None, quantization, message.learned)


def write_adapters(choices: Iterable[AdapterChoice]) -> pb.Adapters:
    listed = [pb.Adapter(name=each.name, model=each.model, revision=each.revision or "") for each in choices]
    return pb.Adapters(adapters=listed)


def read_adapters(message: pb.Adapters) -> tuple[AdapterChoice, ...]:
    return checked_choices([AdapterChoice(each.name, each.model, each.revision or None) for each in message.adapters])
