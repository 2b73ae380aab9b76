"""Decides which requests vLLM's scheduler may consider in a step, when tenants compete. It imports nothing of vLLM.

It is strict between priorities, and gives the tenants of one priority equal shares of the tokens, the places in the
batch and the KV cache. Adapters' slots go in order of arrival. Within a tenant, requests keep vLLM's order.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from specfleet_store.tenants import Tenant
from specfleet_vllm.step_limit import StepLimit

Request = Any
"""vLLM's. `compatibility.py` lists the attributes that are read here."""

_PROMPTS_FIRST_TURNS = 4
"""In short steps, a tenant's prompts go before its replies in one turn of this many."""


class Capacity(NamedTuple):
    places: int
    step_tokens: int
    kv_tokens: int
    adapters: int
    """How many LoRA adapters may run at once."""


@dataclass
class TenantPlan:
    """What vLLM's scheduler is given for one step."""

    max_tokens: int
    victims: list[Request] = field(default_factory=list)
    """The running requests to preempt first."""
    running: list[Request] = field(default_factory=list)
    """The others, in the order in which they get tokens. If they outgrow the KV cache, the last is preempted."""
    held: list[Request] = field(default_factory=list)
    """Those of them that skip this step."""
    admissible: list[Request] = field(default_factory=list)
    """The waiting requests that may start, in order."""
    is_limited: bool = False
    """Whether the step is kept short."""
    urgent_prompts: list[Request] = field(default_factory=list)
    """The prompts of the best priority that it is meant to read."""


@dataclass(eq=False)
class _Account:
    """One tenant's requests, and what it has had."""

    tenant: Tenant
    served_tokens: int
    requests: int = 0
    turns: int = 0
    last_step: int = 0
    refused: Request = None
    """The waiting request for which the KV cache had no room when it was last tried."""
    running: list[Request] = field(default_factory=list)
    waiting: list[Request] = field(default_factory=list)
    parked: list[Request] = field(default_factory=list)
    """Those that hold KV and do not run, such as while it is loaded from the host. vLLM starts them first."""


class _SlotClaim(NamedTuple):
    """The request that is next in line for an adapter's slot. Later ones leave it a slot."""

    request: Request
    draining: int | None
    """The adapter whose slot it waits for, if none is free."""


class TenantPolicy:
    """Keeps each tenant's account from step to step."""

    def __init__(self, capacity: Capacity, limit: StepLimit | None) -> None:
        """`limit` is None if vLLM cannot read a prompt in chunks."""
        self._capacity = capacity
        self._limit = limit
        self._accounts: dict[Tenant, _Account] = {}
        self._account_of: dict[str, _Account] = {}
        self._last_step: dict[str, int] = {}
        self._steps = 0

    @property
    def is_contended(self) -> bool:
        """If it is not, vLLM schedules as it would alone."""
        return len(self._accounts) > 1 or any(map(self._is_outranked, self._accounts))

    def on_added(self, request_id: str, tenant: Tenant) -> None:
        if self._limit:
            self._limit.expected.on_arrival(tenant)
        if tenant not in self._accounts:
            self._accounts[tenant] = _Account(tenant, min(self._served_tokens(tenant.priority), default=0))
        self._account_of[request_id] = self._accounts[tenant]
        self._accounts[tenant].requests += 1

    def on_removed(self, request_id: str) -> None:
        self._last_step.pop(request_id, None)
        account = self._account_of.pop(request_id, None)
        if account:
            account.requests -= 1
            if not account.requests:
                del self._accounts[account.tenant]

    def on_refused(self, request: Request) -> None:
        """Notes that the KV cache had no room for a waiting request."""
        self._account_of[request.request_id].refused = request

    def on_scheduled(self, tokens_by_request: Mapping[str, int]) -> None:
        self._steps += 1
        for request_id, tokens in tokens_by_request.items():
            account = self._account_of[request_id]
            account.served_tokens += tokens
            account.turns += account.last_step < self._steps
            account.last_step = self._steps
            self._last_step[request_id] = self._steps
            if account.refused and account.refused.request_id == request_id:
                account.refused = None
        most = {priority: max(self._served_tokens(priority)) for priority in {each.priority for each in self._accounts}}
        for tenant, account in self._accounts.items():  # None falls over a step behind, so none can save up.
            account.served_tokens = max(account.served_tokens, most[tenant.priority] - self._capacity.step_tokens)

    def plan(
        self,
        running: Iterable[Request],
        waiting: Iterable[Request],
        parked: Iterable[Request],
        is_ready: Callable[[Request], bool],
    ) -> TenantPlan:
        """`running` and `waiting` are in vLLM's order. A request is not ready while, say, its grammar compiles."""
        for account in self._accounts.values():
            account.running = []
            account.waiting = []
            account.parked = []
        for request in running:
            self._account_of[request.request_id].running.append(request)
        for request in waiting:
            self._account_of[request.request_id].waiting.append(request)
        for request in parked:
            self._account_of[request.request_id].parked.append(request)
        step = _Step(list(self._accounts.values()), self._capacity, is_ready, self._last_step)
        for _, group in groupby(step.in_turn(), lambda account: account.tenant.priority):
            peers = list(group)
            if self._limit and self._is_outranked(peers[0].tenant):
                step.shorten(self._limit.tokens)
            step.serve(peers)
            if step.reads_prompt:  # A worse priority would delay its first token.
                break
        return step.finish()

    def _is_outranked(self, tenant: Tenant) -> bool:
        return self._limit is not None and tenant.priority > self._limit.expected.best()

    def _served_tokens(self, priority: int) -> list[int]:
        return [each.served_tokens for each in self._accounts.values() if each.tenant.priority == priority]


class _Step:
    """Builds one `TenantPlan`. It counts a prompt's tokens as if none were cached, and vLLM holds the step's limit."""

    def __init__(
        self,
        accounts: list[_Account],
        capacity: Capacity,
        is_ready: Callable[[Request], bool],
        last_step: Mapping[str, int],
    ) -> None:
        self._accounts = accounts
        self._capacity = capacity
        self._is_ready = is_ready
        self._last_step = last_step
        self._plan = TenantPlan(capacity.step_tokens)
        self._tokens_left = capacity.step_tokens
        self._free_places = capacity.places - sum(len(each.running) + len(each.parked) for each in accounts)
        self._chosen: dict[Request, None] = {}
        self._starting: dict[_Account, list[Request]] = {account: [] for account in accounts}
        self._tried_last: list[_Account] = []
        self._adapters = self._adapters_in_use()
        self._claim: _SlotClaim | None = None
        self._is_closed = False
        """Whether nothing else may start, as when a better priority waits."""
        self.reads_prompt = False

    def in_turn(self) -> list[_Account]:
        """Makes room in the KV cache for those that are owed it. They go first, and then the least served."""
        owed = [account for account in self._accounts if self._make_kv_room(account)]
        return sorted(
            self._accounts,
            key=lambda each: (each.tenant.priority, each not in owed, each.served_tokens, each.last_step),
        )

    def shorten(self, tokens: int) -> None:
        """Limits the rest of the step. Replies of the best priority take up to half of the limit away."""
        if not self._plan.is_limited:
            used = self._plan.max_tokens - self._tokens_left
            self._tokens_left = min(self._tokens_left, max(tokens - used, tokens // 2))
            self._plan.max_tokens = used + self._tokens_left
            self._plan.is_limited = True

    def serve(self, peers: list[_Account]) -> None:
        """Gives the tenants of one priority their turns."""
        self._claim = self._claim_slot(peers) if self._capacity.adapters and len(peers) > 1 else None
        if not self._plan.is_limited:
            for account in peers:
                self._add_decodes(account)
        for account in peers:
            if account.turns % _PROMPTS_FIRST_TURNS:
                self._add_decodes(account)
            self._add_prompts(account)
            self._add_decodes(account)
        self._is_closed |= any(any(map(self._is_ready, account.waiting)) for account in peers)

    def finish(self) -> TenantPlan:
        plan = self._plan
        plan.admissible += [account.refused for account in sorted(self._tried_last, key=self._rank_as_victim)]
        for account in sorted(self._accounts, key=self._rank_as_victim):
            plan.running += [request for request in account.running if not request.is_prefill_chunk]
        prompts = [request for account in self._accounts for request in account.running if request.is_prefill_chunk]
        plan.held = [request for request in plan.running + prompts if request not in self._chosen]
        chosen_prompts = [request for request in self._chosen if request.is_prefill_chunk]
        plan.running += chosen_prompts + [request for request in prompts if request not in self._chosen]
        priority_of = {request: account.tenant.priority for account in self._accounts for request in account.running}
        plan.running = sorted(filter(priority_of.__contains__, plan.running), key=priority_of.__getitem__)
        return plan

    def _add_decodes(self, account: _Account) -> None:
        """Those that have gone longest without a step are first."""
        decoding = [each for each in account.running if not each.is_prefill_chunk and each not in self._chosen]
        for request in sorted(decoding, key=lambda each: self._last_step.get(each.request_id, 0)):
            if self._tokens_left <= 0:
                return
            self._chosen[request] = None
            self._tokens_left -= 1 + len(request.spec_token_ids)

    def _add_prompts(self, account: _Account) -> None:
        for request in account.running:
            # vLLM serves running requests first, so this one would take the tokens of a tenant whose turn is earlier.
            if request.is_prefill_chunk and self._tokens_left > 0 and not self._plan.admissible:
                self._chosen[request] = None
                self._read(request)
        for request in account.parked:
            if self._tokens_left > 0 and self._is_ready(request):
                self._read(request)
        if not self._is_closed:
            self._start_waiting(account)

    def _start_waiting(self, account: _Account) -> None:
        for request in account.waiting:
            if self._tokens_left <= 0 and not self._plan.admissible:
                return
            if not self._is_ready(request) or self._is_behind_claim(request):
                continue
            if not self._find_adapter_slot(account, request):
                continue
            if not self._find_place(account, request):
                return
            self._free_places -= 1
            self._starting[account].append(request)
            if request is account.refused:
                self._tried_last.append(account)  # vLLM stops at a request that does not fit.
                self._is_closed = not account.running  # Or small requests of its peers would pass it for ever.
                return
            self._plan.admissible.append(request)
            self._read(request)

    def _read(self, request: Request) -> None:
        self._tokens_left -= max(1, request.num_tokens - request.num_computed_tokens)
        self.reads_prompt = True
        if not self._plan.is_limited:
            self._plan.urgent_prompts.append(request)

    def _find_place(self, account: _Account, request: Request) -> bool:
        if self._free_places == 1 and self._owes_last_place(account):
            return False
        while self._free_places <= 0:
            if self._tokens_left <= 0 or not self._displace_for(account, request):
                return False
        return True

    def _owes_last_place(self, account: _Account) -> bool:
        """Whether a peer that holds fewer is waiting, and would only take the place away again."""
        return any(
            peer.tenant.priority == account.tenant.priority
            and len(peer.waiting) > len(self._starting[peer])
            and not peer.refused
            and len(self._holding(peer)) < len(self._holding(account))
            for peer in self._accounts
        )

    def _make_kv_room(self, account: _Account) -> bool:
        if account.refused not in account.waiting:
            account.refused = None
        if account.refused and self._displace_for(account, account.refused):
            account.refused = None
            return True
        return False

    def _claim_slot(self, peers: list[_Account]) -> _SlotClaim | None:
        """The oldest request that lacks a slot claims the one that the fewest use, or steady traffic would keep it out.

        It must be first in its tenant's queue, since one that its own tenant starves would keep the slot empty.
        """
        firsts = [next(filter(self._is_ready, account.waiting), None) for account in peers]
        lacking = [each for each in firsts if each and _adapter_of(each) not in {0, *self._adapters}]
        if not lacking:
            return None
        request = min(lacking, key=lambda each: each.arrival_time)
        if len(self._adapters) < self._capacity.adapters:
            return _SlotClaim(request, draining=None)
        better = [account for account in self._accounts if account.tenant.priority < peers[0].tenant.priority]
        in_reach = self._adapters - {_adapter_of(each) for account in better for each in self._holding(account)}
        users = Counter(_adapter_of(each) for account in peers for each in self._holding(account))
        return _SlotClaim(request, min(in_reach, key=lambda each: (users[each], each))) if in_reach else None

    def _is_behind_claim(self, request: Request) -> bool:
        """Whether it came after the claim, and would keep or take the slot that is claimed."""
        adapter = _adapter_of(request)
        if not self._claim or not adapter or request.arrival_time <= self._claim.request.arrival_time:
            return False
        claimed = _adapter_of(self._claim.request)
        if adapter == claimed or adapter in self._adapters:
            return adapter == self._claim.draining
        return len(self._adapters | {claimed}) >= self._capacity.adapters

    def _find_adapter_slot(self, account: _Account, request: Request) -> bool:
        """A slot is taken from tenants of a worse priority, if no others use it."""
        adapter = _adapter_of(request)
        if adapter and adapter not in self._adapters and len(self._adapters) >= self._capacity.adapters:
            worse = [each for each in self._accounts if each.tenant.priority > account.tenant.priority]
            kept = self._adapters_in_use(without=worse)
            dropped = min(self._adapters - kept, default=None)
            if dropped is None or self._tokens_left <= 0:
                return False
            for rival in worse:
                for victim in [each for each in rival.running if _adapter_of(each) == dropped]:
                    self._preempt(rival, victim)
            self._adapters.remove(dropped)
        if adapter:
            self._adapters.add(adapter)
        return True

    def _adapters_in_use(self, without: Iterable[_Account] = ()) -> set[int]:
        """Leaves out the running requests of some tenants."""
        requests = [request for account in self._accounts for request in account.parked]
        requests += [
            request for account in set(self._accounts).difference(without) for request in self._holding(account)
        ]
        return set(filter(None, map(_adapter_of, requests)))

    def _displace_for(self, account: _Account, request: Request) -> bool:
        """Preempts a request of a worse priority, or one of a peer that would still have no less than this tenant."""
        priority = account.tenant.priority
        rivals = [
            each
            for each in self._accounts
            if each is not account
            and each.tenant.priority >= priority
            and len(each.running) > (each.tenant.priority == priority)  # A peer keeps one.
        ]
        if not rivals:
            return False
        rival = max(rivals, key=self._rank_as_victim)
        held = self._holding(account)
        is_entitled = rival.tenant.priority > priority or not held
        if not is_entitled and self._share(rival.running[:-1]) < self._share([*held, request]):
            return False
        self._preempt(rival, rival.running[-1])
        return True

    def _preempt(self, account: _Account, victim: Request) -> None:
        account.running.remove(victim)
        self._plan.victims.append(victim)
        self._free_places += 1

    def _holding(self, account: _Account) -> list[Request]:
        return account.running + account.parked + self._starting[account]

    def _rank_as_victim(self, account: _Account) -> tuple[int, float]:
        return account.tenant.priority, self._share(account.running)

    def _share(self, requests: list[Request]) -> float:
        """The dominant share: of the places or of the KV cache, whichever is larger."""
        tokens: int = sum(request.num_tokens for request in requests)
        return max(len(requests) / self._capacity.places, tokens / self._capacity.kv_tokens)


def _adapter_of(request: Request) -> int:
    return request.lora_request.lora_int_id if request.lora_request else 0
