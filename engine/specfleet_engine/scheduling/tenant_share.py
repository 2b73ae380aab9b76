"""One tenant's callers. Tenants share the engine first, and each one's callers then share what it gets."""

from dataclasses import dataclass, field

from specfleet_engine.scheduling.caller import Caller
from specfleet_store.tenants import Tenant


@dataclass(eq=False)
class TenantShare:
    """A tenant that has requests in the engine, and what it has had of it."""

    tenant: Tenant
    served_tokens: int
    """Grows by the tokens that it computes. Only its difference from those of other tenants has a meaning."""
    callers: dict[tuple[str, int], Caller] = field(default_factory=dict)
    running_callers: dict[Caller, None] = field(default_factory=dict)
    """In short steps, the one that has gone longest without a step is first."""
    running: int = 0
    """How many of its sequences run."""
    waiting: int = 0
    turns: int = 0
    """The steps in which it has computed something while it competed."""
    last_step: int = 0

    @property
    def priority(self) -> int:
        return self.tenant.priority

    @property
    def waiting_callers(self) -> int:
        """How many of its callers have nothing running."""
        return len(self.callers) - len(self.running_callers)

    def pages(self) -> int:
        """Counts a shared page for each sequence that has it, which takes no walk over the pages."""
        return sum(len(sequence.kv.pages) for caller in self.running_callers for sequence in caller.running)
