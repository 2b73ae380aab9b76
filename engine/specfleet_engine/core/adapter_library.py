"""The LoRA adapters that an engine offers, by the names that requests give as their model."""

import threading
from dataclasses import replace
from weakref import WeakValueDictionary

from specfleet_api.adapters import adapted_fingerprint
from specfleet_api.generation import InvalidRequest, ModelInfo, Request
from specfleet_api.settings import StartupError
from specfleet_engine.executor.adapter_ranks import AdapterRanks
from specfleet_engine.loader.peft_adapter import AdapterFiles, AdapterWeights, read_adapter


class AdapterLibrary:
    """Holds the adapters in the host's memory. One that is replaced or removed stays for the requests that hold it.

    Any thread may read and look up. One at a time may `offer`.
    """

    def __init__(self, info: ModelInfo, ranks: AdapterRanks | None) -> None:
        self.info = info
        """The model, with the adapters that are on offer."""
        self._ranks = ranks
        self._by_name: dict[str, AdapterWeights] = {}
        self._by_digest: WeakValueDictionary[str, AdapterWeights] = WeakValueDictionary()
        self._sharing = threading.Lock()

    def read(self, files: AdapterFiles) -> AdapterWeights:
        """Reads and checks an adapter, and gives it to the other ranks. It is slow, and raises `StartupError`."""
        ranks = self._ranks
        if ranks is None:
            raise StartupError("this engine has no room for adapters; start it with --adapter-slots")
        adapter = read_adapter(files, ranks.dtype, ranks.lora.max_rank)
        try:
            ranks.lora.check(adapter.matrices)
        except StartupError as error:
            raise StartupError(f"{files.weights}: {error}") from error
        with self._sharing:
            known = self._by_digest.get(adapter.digest)
            if known:
                return known
            ranks.share(adapter, others=list(self._by_digest))
            self._by_digest[adapter.digest] = adapter
        return adapter

    def offer(self, name: str, adapter: AdapterWeights | None) -> None:
        """Gives later requests for `name` this adapter. None withdraws the name."""
        if name == self.info.name:
            raise StartupError(f"{name} names the base model; give the adapter another name")
        others = {each: weights for each, weights in self._by_name.items() if each != name}
        self._by_name = others | {name: adapter} if adapter else others
        self.info = replace(self.info, adapters={each: weights.digest for each, weights in self._by_name.items()})

    def find(self, request: Request) -> AdapterWeights | None:
        """Returns the adapter that the request has been given, or else the one that it names, if any.

        Whoever sets `request.adapter` must hold on to that adapter.
        """
        return self._by_digest[request.adapter] if request.adapter else self._by_name.get(request.model)

    def bind(self, request: Request, adapter: AdapterWeights) -> Request:
        """Puts the adapter in the request's cache scope. A reply that other weights began cannot go on with it."""
        fingerprint = adapted_fingerprint(self.info.fingerprint, adapter.digest)
        if request.fingerprint not in ("", fingerprint):
            raise InvalidRequest("fingerprint", f"the fingerprint is another model's; this is {fingerprint}")
        return replace(request, adapter=adapter.digest, fingerprint="")
