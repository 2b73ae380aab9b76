"""Shows llguidance a vocabulary in which a reply's markers are ordinary text."""

import re

import llguidance

from specfleet_engine.tokenizer.tokenizer import Tokenizer


class MarkerVocabulary:
    """The object that `llguidance.TokenizerWrapper` wraps. Only the `special_ids` are special in it.

    Given a tokenizer.json, llguidance makes every added token such as `</think>` special, and no regular expression can
    then match it. Here a grammar sees the same text as the reply's parser, however the model spells a marker.
    """

    def __init__(self, tokenizer: Tokenizer, plain: llguidance.LLTokenizer, special_ids: frozenset[int]) -> None:
        self.eos_token_id = plain.eos_token
        self.bos_token_id = None
        self.tokens = [tokenizer.spell(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted(token for token in special_ids if token < tokenizer.size)
        self._plain = plain
        self._markers = {
            self.tokens[token]: token
            for token in range(tokenizer.size)
            if plain.is_special_token(token) and token not in special_ids and self.tokens[token]
        }
        longest_first = b"|".join(map(re.escape, sorted(self._markers, key=len, reverse=True)))
        self._marker_pattern = re.compile(b"(%b)" % (longest_first or b"(?!)"))  # (?!) matches nothing.

    def __call__(self, text: bytes) -> list[int]:
        """Encodes text that a grammar forces."""
        tokens = []
        for index, piece in enumerate(self._marker_pattern.split(text)):  # Text and markers alternate.
            tokens += [self._markers[piece]] if index % 2 else self._plain.tokenize_bytes(piece)
        return tokens
