"""The ids of texts, with no special tokens added and nothing cut."""

from typing import Any


def plain_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    if not texts:
        return []
    if not _only_calls_its_backend(tokenizer):
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return tokenizer(texts, **options)["input_ids"]
    # A call of the tokenizer would set the same, but would also work out each token's offsets.
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if backend.encode_special_tokens != tokenizer.split_special_tokens:
        backend.encode_special_tokens = tokenizer.split_special_tokens
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _only_calls_its_backend(tokenizer: Any) -> bool:
    from transformers import PreTrainedTokenizerFast

    return isinstance(tokenizer, PreTrainedTokenizerFast) and all(
        getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name, False)
        for name in ("__call__", "_encode_plus")
    )
