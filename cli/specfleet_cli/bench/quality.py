"""`specfleet bench quality`: loads a model with each KV setting in turn, and compares it with full precision."""

import gc
import json
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean

from specfleet_api.settings import EngineSettings, Eviction, KvDtype
from specfleet_cli.bench import outputs, tables
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.plot import bar_plots
from specfleet_cli.bench.text import read_text
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.eval.kv_quality import SPARE_TOKENS, Quality, RandomEviction, measure
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.evictor import Evictor

_CHARS_A_TOKEN = 32
"""More than any text averages, so that a long file is not tokenised whole."""


@dataclass(frozen=True)
class Row:
    """One setting's results. The fields are the keys of the saved report."""

    setting: str
    capacity: float
    """Tokens of a request for the same memory, over those in full precision."""
    perplexity: float
    perplexity_change: float
    agreement: float
    acceptance: float | None
    needles: float | None


@dataclass
class Study:
    """Measures several KV settings on the same windows of text."""

    settings: EngineSettings
    windows: int
    context: int
    scored: int
    needles: int
    rows: list[Row] = field(default_factory=list)
    _texts: list[list[int]] = field(default_factory=list)
    _exact: Quality | None = None

    def run(
        self, path: Path | None, formats: list[KvDtype], layers: str | None, rules: list[str], ratios: list[float]
    ) -> None:
        text = read_text(path) if path else _python_reference()
        exact = replace(self.settings, max_model_len=self.context + self.scored + SPARE_TOKENS)
        quantised = [replace(exact, kv_dtype=kind, full_precision_layers=layers) for kind in formats]
        engine = load_engine(exact, return_attention_scores=bool(rules))
        self._split_into_windows(engine, text)
        self._measure(engine, "full precision", 1)
        for ratio in ratios:
            for name in rules:
                rule = RandomEviction if name == "Random" else EVICTION_POLICIES[Eviction(name)]
                engine.set_evictor(Evictor(engine.runner, rule, KvBudget(ratio=ratio), engine.stats))
                self._measure(engine, f"{name} {ratio:g}", 1 / (1 - ratio))
        exact_bytes = engine.runner.token_bytes
        for settings in quantised:
            del engine  # two would not fit
            gc.collect()
            engine = load_engine(settings)
            self._measure(engine, str(settings.kv_dtype), exact_bytes / engine.runner.token_bytes)

    def publish(self, json_path: Path | None, plot_path: Path | None) -> None:
        rows = self.rows
        texts = {}
        method = {name: getattr(self, name) for name in ("windows", "context", "scored", "needles")}
        if json_path:
            models = {"model": self.settings.model, "draft": self.settings.draft}
            texts[json_path] = json.dumps(models | method | {"settings": list(map(asdict, rows))}, indent=2) + "\n"
        panels: dict[str, list[float | None]] = {
            "Perplexity, % more": [row.perplexity_change for row in rows],
            "Agreement, %": [row.agreement for row in rows],
            "Acceptance, %": [row.acceptance for row in rows],
            "Needles found, %": [row.needles for row in rows],
        }
        if plot_path:
            known = {name: [100 * (x or 0) for x in shares] for name, shares in panels.items() if None not in shares}
            texts[plot_path] = bar_plots([row.setting for row in rows], known)
        columns = ["Setting", "Tokens held", "Perplexity", "Change", "Agreement", "Acceptance", "Needles"]
        title = "Windows: {windows}, of {context} + {scored} tokens. Needles: {needles}".format(**method)
        try:
            outputs.write(texts)
        finally:
            tables.print_table(tables.Table(title, columns, list(map(_cells, rows))))

    def _split_into_windows(self, engine: Engine, text: str) -> None:
        size = self.context + self.scored
        tokens = engine.tokenizer.encode(text[: _CHARS_A_TOKEN * self.windows * size])
        if len(tokens) < self.windows * size:
            raise BenchError(
                f"the text has {len(tokens)} tokens, and {self.windows} windows of {size} need {self.windows * size};"
                " give a longer one, or lower --windows"
            )
        opening = engine.tokenizer.encode("")  # such as a token that every text begins with
        self._texts = [tokens[:size]] + [
            (opening + tokens[index * size : (index + 1) * size])[:size] for index in range(1, self.windows)
        ]

    def _measure(self, engine: Engine, name: str, capacity: float) -> None:
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        quality = measure(engine, self._texts, self.context, self.needles)
        self._exact = self._exact or quality  # full precision is measured first
        exact = self._exact
        change = quality.perplexity / exact.perplexity - 1
        needles = fmean(quality.found) if quality.found else None
        self.rows.append(
            Row(name, capacity, quality.perplexity, change, quality.agreement(exact), quality.acceptance, needles)
        )


def _cells(row: Row) -> list[str]:
    shares = ["-" if share is None else f"{share:.0%}" for share in (row.acceptance, row.needles)]
    exactness = [f"{row.perplexity:.2f}", f"{row.perplexity_change:+.1%}", f"{row.agreement:.1%}"]
    return [row.setting, f"{row.capacity:.2f}x", *exactness, *shares]


def _python_reference() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise BenchError("this Python comes without its language reference; give a text with --text") from error
    return " ".join("\n".join(topics.values()).split())
