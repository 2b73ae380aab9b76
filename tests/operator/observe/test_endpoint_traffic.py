"""What an endpoint's pods tell its members' scaling."""

from specfleet_operator.observe.endpoint import parse_endpoint
from specfleet_operator.observe.endpoint_traffic import MemberTraffic
from specfleet_operator.observe.snapshot import GatewayStats
from specfleet_operator.runtimes.reading import SplitCount

IDLE = GatewayStats(idle=True)
NOT_IDLE = GatewayStats()


def reading(held=0, open=0, ended=0):
    return parse_endpoint(
        f'specfleet_gateway_held_requests{{deployment="chat"}} {held}\n'
        f'specfleet_gateway_open_requests{{deployment="chat"}} {open}\n'
        f'specfleet_gateway_requests_total{{deployment="chat",outcome="stop"}} {ended}\n'
        'specfleet_gateway_held_requests{deployment="other"} 0\n'
        'specfleet_gateway_open_requests{deployment="other"} 0\n'
    )


def test_held_requests_wake_their_member_once_and_no_other():
    traffic = MemberTraffic()
    assert traffic.update({"a": reading(), "b": reading()}) == []
    assert traffic.update({"a": reading(held=1, open=1), "b": reading(held=2, open=2)}) == ["chat"]
    assert (traffic.stats("chat"), traffic.stats("other")) == (GatewayStats(held=3), IDLE)
    assert traffic.update({"a": reading(held=1, open=1), "b": reading()}) == []


def test_a_canarys_counts_reach_its_member_from_every_pod():
    page = 'specfleet_gateway_split_requests_total{deployment="chat",outcome="rejected",replica="chat-canary-1"} 3\n'
    traffic = MemberTraffic()
    traffic.update({"a": parse_endpoint(page), "b": parse_endpoint(page), "c": None})
    assert traffic.stats("chat").split == (SplitCount("chat-canary-1", "rejected", 3),) * 2


def test_a_member_is_idle_only_when_every_pod_says_so_twice():
    traffic = MemberTraffic()
    seen = [traffic.stats("chat")]
    for scrape in (reading(), reading(), reading(open=1), reading(ended=1), reading(ended=1), None):
        traffic.update({"a": reading(), "b": scrape})
        seen.append(traffic.stats("chat"))
    assert seen == [NOT_IDLE, NOT_IDLE, IDLE, NOT_IDLE, NOT_IDLE, IDLE, NOT_IDLE]
    traffic.update({"a": None})
    assert (traffic.stats("chat"), traffic.stats("no-member")) == (NOT_IDLE, IDLE)
