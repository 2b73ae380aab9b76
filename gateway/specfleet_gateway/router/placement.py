"""Which replicas can serve a request, and what a reply must keep when it moves between them."""

import math
from collections.abc import Sequence

from specfleet_api.adapters import adapted_fingerprint
from specfleet_api.generation import MAX_LISTED_TOKENS, FinishReason
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import is_saturated
from specfleet_gateway.router.shared_prompt import SharedPrompt


def context_tokens(report: pb.Report) -> float:
    """The most tokens that a request may have on a replica. A report that states no limit has none."""
    return report.max_model_len or math.inf


def with_room(replicas: Sequence[GrpcReplica], prompt_tokens: int | None, max_tokens: int | None) -> list[GrpcReplica]:
    """Returns those of the replicas whose context fits the request, or all of them if none does or it is not known."""
    fitting = [] if prompt_tokens is None else _at_least(replicas, prompt_tokens + (max_tokens or 1))
    return fitting or list(replicas)


def for_new_request(
    replicas: Sequence[GrpcReplica], prompt_tokens: int | None, max_tokens: int | None
) -> list[GrpcReplica]:
    """Returns those of the replicas whose context fits the request, or else those with the longest.

    A request without `max_tokens` asks for no particular length. It takes a shorter context if the longest are
    saturated, since in a rollout they may be few.
    """
    longest_tokens = max((context_tokens(replica.report) for replica in replicas), default=0)
    longest = _at_least(replicas, longest_tokens)
    if prompt_tokens is None:
        return longest
    if max_tokens is not None:
        return _at_least(replicas, prompt_tokens + max_tokens) or longest
    if all(map(is_saturated, longest)):
        return _at_least(replicas, prompt_tokens + 1) or longest
    return longest


class BegunReply:
    """A reply that has its first token. All that its first replica chose for it holds on any later one."""

    def __init__(
        self, request: pb.GenerateRequest, prompt: SharedPrompt, first: pb.GenerateReply, report: pb.Report
    ) -> None:
        """`first` came from the replica with this `report`. Its choices are written into `request`."""
        self.cached_tokens = first.cached_tokens
        self.in_thought = first.in_thought
        self.encoded_prompt: bytes | None = None
        """The serialised tokens that the first replica made of a text or a chat."""
        self.fingerprint = first.fingerprint
        self._logits_fingerprint = ""
        """Set if the reply may go on with a model that differs only in its end tokens."""
        self._adapter = report.adapters.get(request.model, "")
        self._lossy_kv = report.lossy_kv
        self._request = request
        self._prompt_tokens = first.prompt_tokens
        self._too_short_tokens: float = 0
        """The longest context that the reply has run out of."""

        request.fingerprint = first.fingerprint
        sampling = request.sampling
        max_tokens = min(sampling.max_tokens or math.inf, context_tokens(report) - first.prompt_tokens)
        self._max_length_tokens = first.prompt_tokens + max_tokens
        if math.isfinite(max_tokens):
            sampling.max_tokens = int(max_tokens)
            sampling.min_tokens = min(sampling.min_tokens, sampling.max_tokens)
        if not first.HasField("resolved"):
            return
        sampling.MergeFrom(first.resolved.sampling)
        if len(first.resolved.end_tokens) <= MAX_LISTED_TOKENS:
            sampling.ignore_eos = True
            sampling.stop_token_ids[:] = first.resolved.end_tokens
            # A grammar ends at its own engine's end tokens. And an adapter may have been replaced since the report.
            is_reported = (
                not self._adapter or adapted_fingerprint(report.fingerprint, self._adapter) == self.fingerprint
            )
            if is_reported and not (sampling.schema or sampling.call_schemas):
                self._logits_fingerprint = report.logits_fingerprint
        if not prompt.is_tokens:
            self.encoded_prompt = prompt.keep(first.resolved.prompt)

    def same_model(self, replicas: Sequence[GrpcReplica]) -> list[GrpcReplica]:
        """Returns those that have the weights which began the reply, its adapter's too."""
        return list(filter(self._has_same_model, replicas))

    def can_finish(self, replicas: Sequence[GrpcReplica]) -> list[GrpcReplica]:
        """Returns those of the model's replicas that would give the same reply, however long it gets."""
        return _at_least(self._same_kv(replicas), self._max_length_tokens)

    def can_go_on(self, replicas: Sequence[GrpcReplica]) -> list[GrpcReplica]:
        """Returns those that can finish it, or else those with room for more of it, since it may well end early."""
        length_tokens = max(self._prompt_tokens + len(self._request.generated), self._too_short_tokens)
        return self.can_finish(replicas) or _at_least(self._same_kv(replicas), length_tokens + 1)

    def obstacle(self, replicas: Sequence[GrpcReplica]) -> str:
        """Says why the reply can go on at none of the model's replicas."""
        if not self._same_kv(replicas):
            return "no replica has the KV settings that began the reply"
        return f"no replica has a long enough context for it, which may take {self._max_length_tokens} tokens"

    def ran_out_of_context(self, reply: pb.GenerateReply, report: pb.Report) -> bool:
        """Whether `reply` ends only because its replica has a shorter context than the first. That is then noted."""
        length_tokens = reply.prompt_tokens + reply.completion_tokens
        ran_out = (
            reply.finish_reason == FinishReason.LENGTH
            and context_tokens(report) <= length_tokens < self._max_length_tokens
        )
        if ran_out:
            self._too_short_tokens = context_tokens(report)
        return ran_out

    def _has_same_model(self, replica: GrpcReplica) -> bool:
        model = self._request.model
        if replica.fingerprint_of(model) == self.fingerprint:
            return True
        same_logits = bool(self._logits_fingerprint) and replica.report.logits_fingerprint == self._logits_fingerprint
        return same_logits and replica.adapters.get(model, "") == self._adapter

    def _same_kv(self, replicas: Sequence[GrpcReplica]) -> list[GrpcReplica]:
        return [replica for replica in replicas if replica.report.lossy_kv == self._lossy_kv]


def _at_least(replicas: Sequence[GrpcReplica], length_tokens: float) -> list[GrpcReplica]:
    return [replica for replica in replicas if context_tokens(replica.report) >= length_tokens]
