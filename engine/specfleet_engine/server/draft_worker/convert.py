"""Asks and answers to protobuf messages, and back. Reading raises `ValueError` for one that makes no sense."""

import math

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, TopK
from specfleet_engine.speculation.remote.protocol import (
    DraftNode,
    DraftRequest,
    DraftResponse,
    RequestKind,
    SequenceDelta,
    SequenceInit,
    WorkerInfo,
)
from specfleet_gateway.grpc.convert import read_sampling, write_sampling

KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
"""Each side notices in 20 s that the other's machine has gone."""
_MOST_CHOICES = 16


def write_ask(ask: DraftRequest) -> pb.DraftRequest:
    message = pb.DraftRequest(
        number=ask.number,
        kind=pb.DraftRequest.Kind.ValueType(ask.kind),
        forget=ask.forget,
        floor=ask.floor,
        price=ask.price,
    )
    for sequence, tokens, opening, depth, rate in ask.questions:
        question = message.questions.add(sequence=sequence, tokens=tokens, depth=depth, rate=rate)
        if opening:
            question.opening.sampling.CopyFrom(write_sampling(opening.sampling))
            question.opening.prompt_tokens, question.opening.salt = opening.prompt_tokens, opening.salt or ""
    return message


def read_ask(message: pb.DraftRequest) -> DraftRequest:
    questions = [SequenceDelta(q.sequence, list(q.tokens), _opening(q), q.depth, q.rate) for q in message.questions]
    return DraftRequest(
        message.number, RequestKind(message.kind), questions, tuple(message.forget), message.floor, message.price
    )


def _opening(question: pb.SequenceDelta) -> SequenceInit | None:
    if not question.HasField("opening"):
        return None
    given = question.opening
    return SequenceInit(read_sampling(given.sampling), given.prompt_tokens, given.salt or None)


def write_answer(answer: DraftResponse) -> pb.DraftResponse:
    message = pb.DraftResponse(number=answer.number, seconds=answer.seconds, pace=answer.pace)
    for rows in answer.trees:
        tree = message.trees.add()
        for parent, token, choices in rows:
            tree.rows.add(parent=parent, token=token, tokens=choices.tokens, probabilities=choices.probabilities)
    return message


def read_answer(message: pb.DraftResponse, vocabulary: int) -> DraftResponse:
    trees = [[_row(row, index, vocabulary) for index, row in enumerate(tree.rows)] for tree in message.trees]
    return DraftResponse(message.number, trees, message.seconds if 0 <= message.seconds < math.inf else 0, message.pace)


def _row(row: pb.DraftNode, index: int, vocabulary: int) -> DraftNode:
    tokens, probabilities = list(row.tokens), list(row.probabilities)
    if not (0 < len(tokens) == len(probabilities) <= _MOST_CHOICES and row.parent < max(1, index) <= MAX_TREE_NODES):
        raise ValueError("a tree is malformed")
    if max(tokens) >= vocabulary or not all(0 <= probability <= 1.001 for probability in probabilities):
        raise ValueError("a token or its chance is out of range")
    return DraftNode(row.parent, row.token, TopK(tokens, probabilities))


def read_greeting(message: pb.WorkerInfo) -> WorkerInfo:
    sizes, seconds = list(message.sizes), list(message.seconds)
    if not (2 <= len(sizes) == len(seconds) and sizes[0] == 1 and sizes == sorted(set(sizes))):
        raise ValueError("the greeting has no cost curve")
    if not all(0 < each < math.inf for each in seconds):
        raise ValueError("the greeting's costs are out of range")
    return WorkerInfo(message.vocabulary, message.max_len, sizes, seconds)
