"""A tokenizer from a GGUF file's metadata.

Its token ids are the model's own, which is all that a draft needs. It may split a text differently from the model's
real tokenizer, because the file has only a name for the pre-tokenisation rules.
"""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_CONTROL_TOKEN_TYPE = 3
"""GGUF's `token_type` of a special token."""


def gguf_tokenizer(metadata: dict[str, Any]) -> PreTrainedTokenizerFast:
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind = given.get("model")
    if kind not in ("gpt2", "llama") or not given.get("tokens"):
        raise ValueError(f"its tokenizer is {kind!r:.80}, and must be gpt2 or llama, with a list of tokens")
    tokens = list(given["tokens"])
    # The converter gives these names to the rows of the embedding table that have no token.
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    if kind == "gpt2":
        merges = [tuple(merge.split(" ")) for merge in given.get("merges", [])]
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        scored = list(zip(tokens, given.get("scores") or [0.0] * len(tokens), strict=False))
        tokenizer = Tokenizer(models.Unigram(scored, given.get("unknown_token_id", 0), byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    typed = zip(tokens, given.get("token_type", []), strict=False)
    specials = [token for token, token_type in typed if token_type == _CONTROL_TOKEN_TYPE]
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in specials])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
