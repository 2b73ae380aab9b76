"""The headline ratios, each beside the figure that it must reach."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

from benchmarks.compare.ratios import Series, bytes_per_s, paired, series, spread, toughest
from benchmarks.compare.results import ADAPTIVE, FIXED, PLAIN, RANDOM, SAMPLED, Section


@dataclass(frozen=True)
class Goal:
    """One headline ratio by round, with the `threshold` that its median must reach (or stay under, if `at_most`)."""

    measure: str
    values: Series
    threshold: float
    aim: str = ""
    at_most: bool = False
    style: str = "{:.2f}x"
    min_rounds: int = 3

    @property
    def verdict(self) -> str:
        result = spread(self.values)
        if not result:
            return ""
        met = result.median <= self.threshold if self.at_most else result.median >= self.threshold
        return ("yes" if met else "no") + (", but too few rounds" if result.count < self.min_rounds else "")


def figures(section: Section, figure: str, concurrency: int = 0) -> dict[str, Series]:
    """Returns the `Run` property named `figure`, by contender and round. Concurrency 0 matches any."""
    names = dict.fromkeys(run.contender for run in section.runs)
    return {name: series(section.rounds(name, concurrency), attrgetter(figure)) for name in names}


def single(section: Section) -> Iterator[Goal]:
    """Yields the goals for one request at a time."""
    rates = figures(section, "decode_rate")
    ttfts = figures(section, "ttft_s")
    fastest = _best_peer(section, rates)
    quickest = _best_peer(section, ttfts, lower_wins=True)
    yield Goal("One request, greedy, against our plain decoding", _ratio(rates, ADAPTIVE, PLAIN), 2.7, "4x")
    yield Goal(f"The same, against the fastest peer ({fastest})", _ratio(rates, ADAPTIVE, fastest), 1.4, "2x")
    sampled = _ratio(rates, ADAPTIVE + SAMPLED, PLAIN + SAMPLED)
    yield Goal(f"At temperature {section.options['temperature']}, against our plain decoding", sampled, 2.2, "3x")
    limit = max(section.bandwidths)
    shares = series(section.rounds(PLAIN), lambda r: bytes_per_s(r, section.weight_bytes, section.token_bytes) / limit)
    measure = f"Our plain decoding, against the bandwidth limit ({limit / 1e9:.1f} GB/s)"
    yield Goal(measure, shares, 0.85, "95%", style="{:.0%}")
    for against, name in (("our plain decoding", PLAIN), (f"the quickest peer ({quickest})", quickest)):
        yield Goal(f"Time to first token, against {against}", _ratio(ttfts, ADAPTIVE, name), 1.05, at_most=True)


def load(section: Section) -> Iterator[Goal]:
    """Yields a goal for each draft and load: adaptive K against the better of plain decoding and fixed K."""
    for draft, suffix in (("good", ""), ("random", RANDOM)):
        for level in section.options["levels"]:
            rates = figures(section, "throughput", level)
            baselines = {name: rates.get(name, {}) for name in (PLAIN, FIXED + suffix)}
            better = toughest(rates.get(ADAPTIVE + suffix, {}), baselines)
            against = f"fixed K = {section.options['k']}" if better == FIXED + suffix else "plain"
            measure = f"Throughput at {level} concurrent, {draft} draft, against the better baseline ({against})"
            yield Goal(measure, _ratio(rates, ADAPTIVE + suffix, better), 0.97, "above 1x", min_rounds=5)


def crowd(section: Section) -> Iterator[Goal]:
    """Yields the goal for many requests at once."""
    rates = figures(section, "throughput")
    fastest = _best_peer(section, rates)
    measure = f"Throughput at {section.options['crowd']} concurrent, against the fastest peer ({fastest})"
    yield Goal(measure, _ratio(rates, ADAPTIVE, fastest), 1.1, "1.5x")


def quantised(section: Section) -> Iterator[Goal]:
    """Yields the goal for one request at a time with a quantised target."""
    rates = figures(section, "decode_rate")
    fastest = _best_peer(section, rates)
    measure = f"One request, {section.name} target, against the fastest peer at that width ({fastest})"
    yield Goal(measure, _ratio(rates, ADAPTIVE, fastest), 1.2)


def _best_peer(section: Section, values: Mapping[str, Series], lower_wins: bool = False) -> str:
    peers = {run.contender: values[run.contender] for run in section.runs if run.peer}
    return toughest(values.get(ADAPTIVE, {}), peers, lower_wins) or "none ran"


def _ratio(values: Mapping[str, Series], ours: str, baseline: str | None) -> Series:
    return paired(values.get(ours, {}), values.get(baseline or "", {}))


GOALS = {"single": single, "load": load, "crowd": crowd, "int8": quantised, "int4": quantised}
