"""The report's words and its page, from a status that the operator's own code has kept."""

import re
from datetime import UTC, datetime
from html.parser import HTMLParser

from specfleet_cli.report import page, text
from specfleet_cli.report.content import describe
from specfleet_cli.top.source import Resource
from specfleet_operator.observe.snapshot import Devices
from tests.support.savings import HOUR_S, Books, working


def report(books, later_s=0, **changes):
    resource = Resource.model_validate(books.resource.to_manifest() | changes)
    return describe(resource, datetime.fromtimestamp(books.now + later_s, UTC)), resource.status.savings


def table(content):
    rows = (re.split(r"\s{2,}", line.strip()) for line in text.render(content).splitlines())
    return {label: cells for label, *cells in rows if cells}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.links = []
        self.words = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.words += data


def test_the_table_has_hours_and_money_and_shows_a_loss():
    pod = working(busy=0.5, draft=0.25, lookup=0.125)
    books = Books(pod, devices=Devices(engines=1, training=1), cost={"hourlyPrice": 2})
    books.run(8 * HOUR_S, interval=HOUR_S)
    rows = table(report(books)[0])
    assert rows["Used"] == ["16.00", "32.00"]
    assert rows["Replicas"] == rows["Training and trials"] == ["8.00", "16.00"]
    parts = [rows[label][1] for label in ("By the draft", "By lookup", "By learning", "Saved")]
    assert parts == ["4.00", "2.00", "-16.00", "-10.00"]
    assert [rows[label][0] for label in ("Money back, at most", "Headroom")] == ["-8.00", "3.00"]
    assert all("(estimate)" in title for title in rows if "Device-hours" in rows[title] and title != "What it used")


def test_the_notes_say_what_is_missing():
    books = Books(working(busy=1, draft=-0.1))
    books.run(60)
    books.now += HOUR_S
    books.run(60)
    content, _ = report(books, later_s=3 * HOUR_S)
    assert table(content)["Used"] == ["1.033"]
    assert content.sections[-1].text.startswith("No. It takes 10% of the room for KV")
    for words in ("Set spec.cost.hourlyPrice", "For 1.000 device-hours, speculation was not", "has been counted since"):
        assert words in " ".join(content.notes)


def test_without_data_it_says_so_and_shows_no_zeros():
    books = Books(working())
    for changes, words in (({}, "No device-hours have been counted"), ({"status": {}}, "Nothing has been counted")):
        content, savings = report(books, **changes)
        assert words in text.render(content) and not table(content)
        assert words in Page(page.render(content, savings)).words


def test_the_page_stands_alone_and_names_stay_text():
    books = Books(working(busy=1, draft=0.5), cost={"hourlyPrice": 1000})
    books.run(2 * HOUR_S, interval=HOUR_S)
    name = "</title><script>alert(1)</script>{{ 6 * 7 }}"
    parsed = Page(page.render(*report(books, metadata={"name": name, "namespace": "<img src=x>"})))
    assert parsed.tags.count("svg") == 2
    assert not {"script", "img", "link"} & set(parsed.tags)
    assert all(link.startswith("#") for link in parsed.links)
    assert name in parsed.words and "2,000.00" in parsed.words
