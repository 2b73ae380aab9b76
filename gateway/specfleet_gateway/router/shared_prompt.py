"""A prompt in the gateway, which is kept once for all of a request's choices."""

import asyncio
import contextlib

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.util.prefix_hash import PrefixHashes


class SharedPrompt:
    """What the choices of one prompt have in common."""

    def __init__(self, message: pb.GenerateRequest, hashes: PrefixHashes, percentile: float | None = None) -> None:
        self.message = message
        """Only its prompt is set."""
        self.hashes = hashes
        self.percentile = percentile
        """Its conversation's place in a canary's split, if there is one."""
        self.size_bytes = message.ByteSize()
        self.is_tokens = message.HasField("tokens")
        self.length_tokens = len(message.tokens.ids) if self.is_tokens else None
        """A gateway has no tokenizer, so the length of a text is unknown until a replica tells it."""
        self.open_choices = 0
        self.kept = contextlib.ExitStack()
        """Counts its size against the gateway's limit, until it is closed."""
        self.replica: GrpcReplica | None = None
        """The one that was last sent a choice, and so computes the prompt."""
        self.sending = asyncio.Lock()
        """Held while a choice is written to its replica, so that there is one copy of the prompt at a time."""
        self._encodings: dict[bytes, bytes] = {}

    def keep(self, tokens: pb.Tokens) -> bytes:
        """Returns the tokens that a replica made of the prompt, serialised. Equal ones share their memory."""
        data = tokens.SerializeToString()
        return self._encodings.setdefault(data, data)
