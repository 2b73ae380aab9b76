"""Follows the requests that one endpoint has for each of its members. Scaling to and from zero rests on it."""

from collections.abc import Mapping

from specfleet_operator.observe.endpoint_snapshot import EndpointReading
from specfleet_operator.observe.snapshot import GatewayStats
from specfleet_operator.runtimes.reading import SplitCount


class MemberTraffic:
    """Compares the last two scrapes of an endpoint's pods."""

    def __init__(self) -> None:
        self._before: Mapping[str, EndpointReading | None] = {}
        self._latest: Mapping[str, EndpointReading | None] | None = None
        self._members: set[str] = set()
        """Those that the pods had when all last answered."""

    def update(self, readings: Mapping[str, EndpointReading | None]) -> list[str]:
        """Takes a scrape by pod uid. Returns the members for which requests have begun to wait."""
        waiting = {member for member in self._members if self.stats(member).held}
        self._before = self._latest or {}
        self._latest = readings
        answers = list(filter(None, readings.values()))
        members = {member for reading in answers for member in reading.traffic}
        self._members = members if len(answers) == len(readings) else members | self._members
        return sorted(member for member in members - waiting if self.stats(member).held)

    def stats(self, member: str) -> GatewayStats:
        """A member is idle if no pod has an open request for it, and none has ended one since the scrape before."""
        if self._latest is None:
            return GatewayStats()
        if member not in self._members:
            return GatewayStats(idle=True)
        held = 0
        idle = True
        split: list[SplitCount] = []
        for uid, reading in self._latest.items():
            now = reading.traffic.get(member) if reading else None
            earlier = self._before.get(uid)
            before = earlier.traffic.get(member) if earlier else None
            held += int(now.held) if now else 0
            split += now.split if now else ()
            idle = idle and now is not None and before is not None and now.open == 0 and now.ended == before.ended
        return GatewayStats(held, idle, tuple(split))
