"""The rule for which requests may reuse each other's work."""

import hashlib
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

from specfleet_api.generation import Chat, Request

END_USER_FIELDS = ("user", "safety_identifier", "prompt_cache_key")
"""The fields of an HTTP body that name an end user."""
SHARED_ROLES = ("system", "developer")


@dataclass(frozen=True)
class CacheScope:
    """Says with whom a request shares what it leaves in a cache. Every cache takes its keys from here.

    The shared part of a request is its leading system messages and its tools. It is open to all requests with the same
    salt. The rest, its reply included, is private: it is open only to those that also have the same end user. Requests
    without an end user count as one more, for whom the two keys are equal. Nothing is shared between LoRA adapters,
    or between tenants.
    """

    salt: str = ""
    end_user: str = ""
    adapter: str = ""
    """The digest of the adapter's weights, so that one which is replaced under its name finds nothing of the old."""
    tenant: str = ""

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(request.cache_salt, request.end_user, request.adapter, request.tenant.name)

    def shared_key(self, cache: str) -> str:
        """Returns the SHA-256, in hexadecimal, under which the named cache keeps the shared part."""
        owner = f"{cache}+{self.adapter}" if self.adapter else cache
        key = hashlib.sha256(_utf8(f"{owner}\0{self.salt}")).hexdigest()
        # As in `private_key`, with another byte that UTF-8 never has.
        return hashlib.sha256(b"\xfe" + _utf8(key + self.tenant)).hexdigest() if self.tenant else key

    def private_key(self, cache: str) -> str:
        """Returns the SHA-256, in hexadecimal, under which the named cache keeps the private part."""
        shared_key = self.shared_key(cache)
        if not self.end_user:
            return shared_key
        # UTF-8 never has the byte 0xFF, so no salt can spell this. The shared key's fixed length delimits the user.
        return hashlib.sha256(b"\xff" + _utf8(shared_key + self.end_user)).hexdigest()


def shared_part(chat: Chat) -> Chat:
    """Returns the conversation with only its tools and its leading system messages."""
    leading = takewhile(lambda message: message.role in SHARED_ROLES, chat.messages)
    return replace(chat, messages=tuple(leading), template_kwargs="", documents="", continue_final_message=False)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
