"""The tokenisation of release 0.1.0, for the runs that it started. Do not correct it.

Those runs fingerprint their tokens, so they resume only if each token stays as it was. New runs
use `causal_text` and `chat`, and `older_runs` warns where the two differ.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from trainer.data.cells import text_of
from trainer.data.formats.json_rows import is_too_deep, too_deep
from trainer.data.formats.plain import pieces
from trainer.data.hub import first_line
from trainer.data.rows import Row
from trainer.errors import ConfigError, DataError
from trainer.tasks.hf.causal_text import CausalPreprocessor, Piece
from trainer.tasks.hf.origins import BlockStarts
from trainer.tasks.hf.preprocessor import TrainingFacts
from trainer.tasks.hf.seq2seq_pairs import Seq2SeqPairs
from trainer.tasks.hf.tokens import Tokens
from trainer.utils.formatting import quoted

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT files use these.
SHAPE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
ASKS_FOR_THE_DAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

Message = dict[str, Any]


class ReleasedSeq2SeqPairs(Seq2SeqPairs):
    def without_edge_tokens(self, text: str) -> str:
        return text


class ReleasedCausal(CausalPreprocessor):
    """It inherits the checks of the model and the batching, and nothing that decides a token."""

    def whole_prompts(self, rows: list[Row]) -> list[list[int]]:
        return self._prompt_ids([self.text_at(row, 0) for row in rows])

    def _truncate(self, rows: list[tuple[list[int], list[int]]]) -> Tokens:
        ids, trained = zip(*(self._fit(*row) for row in rows), strict=True)
        truncated = [len(whole) > self.token_limit for whole, _ in rows]
        return Tokens({"input_ids": ids, "trained": trained}, truncated)

    def _fit(self, ids: list[int], trained: list[int]) -> tuple[list[int], list[int]]:
        """Cuts the prompt's start, down to half the length, and then the response's end."""
        prompt = trained.index(1, 1)
        room = max(self.token_limit - (len(ids) - prompt), self.token_limit // 2)
        kept = self._shorten(ids[:prompt], room)
        ids, trained = kept + ids[prompt:], [0] * len(kept) + trained[prompt:]
        return ids[: self.token_limit], trained[: self.token_limit]

    def _shorten(self, prompt: list[int], room: int) -> list[int]:
        if len(prompt) <= room:
            return prompt
        opening = len(self._opening) if len(self._opening) < room else 0
        return prompt[:opening] + prompt[len(prompt) - room + opening :]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"]

    def _prompt_ids(self, prompts: list[str]) -> list[list[int]]:
        """Tokenised apart from the response, as they will be when the model has to write it."""
        ends = [self.clip(prompt, from_end=True) for prompt in prompts]
        encoded = self._ids([end + self.separator for end in ends])
        return [self._opening + ids or [self.tokenizer.eos_token_id] for ids in encoded]

    @cached_property
    def _opening(self) -> list[int]:
        """The start-of-text token, for a model whose tokenizer adds one."""
        start = self.tokenizer("a")["input_ids"][:1]
        return [] if start == self._ids(["a"])[0][:1] else start


class ReleasedPackedText(ReleasedCausal):
    """Joins the documents, each closed by the end-of-text token, and cuts them into blocks."""

    reads_documents = True
    reports_unused_columns = False
    missing_column_advice = (
        " To train on responses alone, set task.prompt and task.response, or task.messages."
    )

    def example(self, row: Row) -> Piece:
        return Piece(self.text_at(row, 0), row.continues, row.spans_lines)

    def tokenise(self, batches: Iterable[list[Piece]]) -> Iterator[Tokens]:
        size, is_open = self.token_limit, False
        waiting: list[int] = []
        starts = BlockStarts(self.tokenizer, size)
        for batch in batches:
            parts = [list(pieces(piece.text)) for piece in batch]
            encoded = iter(self._ids([piece for part in parts for piece in part]))
            for part, (text, continues, spans_lines) in zip(parts, batch, strict=True):
                before = len(waiting)
                ids = [number for _ in part for number in next(encoded)]
                if is_open or text.strip():
                    waiting += [] if is_open else self._opening
                    waiting += ids if continues else [*ids, self.tokenizer.eos_token_id]
                    is_open = continues
                starts.add(waiting[before:], spans_lines)
            blocks = [waiting[at : at + size] for at in range(0, len(waiting) - size + 1, size)]
            del waiting[: len(blocks) * size]
            if blocks:
                yield Tokens(
                    {"input_ids": blocks}, [False] * len(blocks), *starts.take(len(blocks))
                )
        if len(waiting) > 1:  # A lone token predicts nothing.
            yield Tokens({"input_ids": [waiting]}, [False], *starts.take(1))


class ReleasedPromptResponse(ReleasedCausal):
    """Only the response and the end-of-text token after it are trained."""

    def example(self, row: Row) -> tuple[str, str]:
        return self.prompt_and_response(row)

    def tokenise(self, batches: Iterable[list[tuple[str, str]]]) -> Iterator[Tokens]:
        for pairs in batches:
            prompts = self._prompt_ids([prompt for prompt, _ in pairs])
            responses = self._ids([self.clip(response) for _, response in pairs])
            end = self.tokenizer.eos_token_id
            rows = [
                ([*prompt, *response, end], [0] * len(prompt) + [1] * (len(response) + 1))
                for prompt, response in zip(prompts, responses, strict=True)
            ]
            yield self._truncate(rows)


class Chat(NamedTuple):
    messages: list[Message]
    place: str
    day: date | None = None


class ReleasedConversations(ReleasedCausal):
    """Every reply of the assistant is trained, and nothing else."""

    day: date | None = None  # A template that writes the date gets this in place of today.

    def cache_key(self, training: TrainingFacts) -> Any:
        writes_date = ASKS_FOR_THE_DAY.search(str(self.tokenizer.chat_template))
        return str(self.day or date.today()) if writes_date else None

    def check_model(self) -> None:
        super().check_model()
        if not (self.tokenizer.chat_template and self.tokenizer.is_fast):
            raise ConfigError(
                "task.messages needs a chat template and a fast tokenizer, which "
                f"{self.source.name} lacks. Choose an instruction-tuned model, or use task.prompt "
                "and task.response."
            )

    def example(self, row: Row) -> Chat:
        chat = read_chat(row, self.columns[0].name)._replace(day=self.day)
        if not any(message["role"] == "assistant" for message in chat.messages[1:]):
            raise DataError(
                f"{row.place}: the conversation has no reply from the assistant to learn from. "
                "Add one, or remove the row."
            )
        return chat

    def tokenise(self, batches: Iterable[list[Chat]]) -> Iterator[Tokens]:
        for chats in batches:
            rows = [tokenise_chat(self.tokenizer, chat, self.token_limit) for chat in chats]
            yield self._truncate(rows)

    def stop_ids(self) -> list[int]:
        return super().stop_ids() + closing_ids(self.tokenizer)

    def whole_prompts(self, rows: list[Row]) -> list[list[int]]:
        chats = [self._question(row) for row in rows]  # They get the real date, as in the export.
        return self._ids([render(self.tokenizer, chat, then_reply=True) for chat in chats])

    def _question(self, row: Row) -> Chat:
        """Plain text is a user's message. A conversation's final reply is left for the model."""
        value, column = row.values[0], self.columns[0].name
        if isinstance(value, str) and not "".join(value[:100].split()).startswith("[{"):
            return Chat([{"role": "user", "content": text_of(value, row, column)}], row.place)
        messages = read_chat(row, column).messages
        is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
        return Chat(messages[:-1] if is_answered else messages, row.place)


def read_chat(row: Row, column: str) -> Chat:
    """The messages in a row's only value: a list, or a table's cell that holds one as JSON."""
    value = row.values[0]
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except RecursionError:
            raise too_deep(row.place) from None
        except ValueError:
            pass
        if is_too_deep(value):
            raise too_deep(row.place)
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise DataError(f"{row.place}: {column} must be a list like {SHAPE}, not {quoted(value)}.")
    return Chat([_message(item, row, column) for item in value], row.place)


def _message(given: dict[str, Any], row: Row, column: str) -> Message:
    # Parquet gives every message the fields of all the others, as nulls.
    fields = {key: value for key, value in given.items() if value is not None}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if (known := ROLES.get(str(role).strip().lower())) is None:
        raise DataError(
            f"{row.place}: a message has the role {quoted(role)}. Use system, user or assistant."
        )
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    text = text_of(content, row, f"the content of a message in {column}")
    is_missing = content is None or (known == "assistant" and not text.strip())
    if is_missing and not fields.get("tool_calls"):
        raise DataError(
            f"{row.place}: a message from the {known} has no content. Add or remove it."
        )
    return {"role": known, "content": text, **fields}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def render(tokenizer: Any, chat: Chat, turns: int | None = None, then_reply: bool = False) -> str:
    try:
        template = None
        if day := chat.day:
            own = tokenizer.get_chat_template()
            template = ASKS_FOR_THE_DAY.sub(lambda call: repr(day.strftime(call[2])), own)
        return tokenizer.apply_chat_template(
            chat.messages[:turns],
            chat_template=template,
            tokenize=False,
            add_generation_prompt=then_reply,
        )
    except Exception as error:  # A template raises whatever its author chose.
        raise DataError(
            f"{chat.place}: the model's chat template refuses this conversation "
            f"({first_line(error)}). Correct the row."
        ) from None


def tokenise_chat(tokenizer: Any, chat: Chat, max_length: int) -> tuple[list[int], list[int]]:
    """The tokens up to the last reply, and 1 for those that the assistant writes."""
    text = render(tokenizer, chat)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ends = [end for _, end in encoded["offset_mapping"]]
    trained: list[int] = []
    for turn, message in enumerate(chat.messages):
        if message["role"] != "assistant" or turn == 0:
            continue
        first, last = (bisect_right(ends, at) for at in _reply_span(tokenizer, chat, turn, text))
        trained += [0] * (first - len(trained))
        trained += [1] * (last - len(trained))
        if 1 in trained and len(trained) - trained.index(1) > max_length:
            break  # The rest would be truncated, and each turn costs a rendering of all before it.
    if 1 not in trained[1:]:
        raise _unclear(chat)
    return encoded["input_ids"][: len(trained)], trained


def _reply_span(tokenizer: Any, chat: Chat, turn: int, text: str) -> tuple[int, int]:
    """Where a reply is in the whole text: after the prompt for it, through its closing token."""
    content = chat.messages[turn]["content"].strip()
    so_far = render(tokenizer, chat, turn + 1).rstrip()
    start = _shared(text, render(tokenizer, chat, turn, then_reply=True))
    end = _shared(text, so_far)
    if content in text[start:end]:
        return start, end
    # Some templates write a reply differently once it is not the last: they drop its reasoning.
    content = content.rpartition("</think>")[2].strip()
    if (found := text.find(content, start)) < 0 or content not in so_far:
        raise _unclear(chat)
    end = found + len(content)
    closing = so_far[so_far.rindex(content) + len(content) :]
    return start, end + _shared(text[end:], closing)


def _shared(text: str, start: str) -> int:
    """How many characters of `start` the text begins with."""
    return len(start if text.startswith(start) else commonprefix([text, start]))  # noqa: RUF071


def _unclear(chat: Chat) -> DataError:
    return DataError(
        f"{chat.place}: the assistant's reply cannot be found in what the model's chat template "
        "writes. Format the rows yourself, and use task.prompt and task.response."
    )


def closing_ids(tokenizer: Any) -> list[int]:
    """The special token that ends a reply, which is not always the end-of-text token."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    ids, trained = tokenise_chat(tokenizer, Chat(turns, "task.model"), max_length=1000)
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return [number for number in ids[trained.index(1) :] if number in special][-1:]
