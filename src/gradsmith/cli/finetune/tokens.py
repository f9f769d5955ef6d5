"""Examples as tokens with labels, and as batches of similar lengths."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.cli.finetune.records import Chat, Record, Text
from gradsmith.errors import InvalidValueError
from gradsmith.ir import Array
from gradsmith.training.engine.initial import generator
from gradsmith.training.pretrained.folders import first_line

IGNORED = -100  # the label that transformers' losses pass over


class Tokenized(NamedTuple):
    """A label is its token or `IGNORED`. The model shifts them, so the first never counts."""

    where: str
    ids: Array
    labels: Array

    def part(self, start: int, stop: int) -> "Tokenized":
        return Tokenized(self.where, self.ids[start:stop], self.labels[start:stop])

    @property
    def has_answer(self) -> bool:
        return bool((self.labels[1:] != IGNORED).any())


def tokenized(record: Record, tokenizer: Any, length: int) -> Iterator[Tokenized]:
    """A long plain text comes in windows of `length`. Any other example comes whole."""
    if isinstance(record, Chat):
        for text, spans in _rendered(record, tokenizer):
            yield _labelled(record.where, text, spans, tokenizer, is_templated=True)
        return
    whole = _text(record, tokenizer)
    if record.prompt is not None:
        yield whole
        return
    # They overlap by the one token of each that is not predicted.
    yield from (whole.part(at, at + length) for at in range(0, len(whole.ids) - 1, length - 1))


def _text(record: Text, tokenizer: Any) -> Tokenized:
    """The text and then the end of text, by which the model learns to stop."""
    prompt = record.prompt or ""
    text = prompt + record.completion
    where, ids, labels = _labelled(record.where, text, [(len(prompt), len(text))], tokenizer, False)
    if (end := tokenizer.eos_token_id) is None:
        return Tokenized(where, ids, labels)
    count = len(ids) - (ids[-1:].tolist() == [end])
    return Tokenized(where, np.append(ids[:count], end), np.append(labels[:count], end))


def _labelled(
    where: str, text: str, spans: Sequence[tuple[int, int]], tokenizer: Any, is_templated: bool
) -> Tokenized:
    """The text is tokenized whole, as it will be in use, and tokens that touch a span count."""
    encoded = tokenizer(
        text, add_special_tokens=not is_templated, return_offsets_mapping=True, verbose=False
    )
    ids = np.array(encoded["input_ids"], np.int64)
    starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
    counts = np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
    return Tokenized(where, ids, np.where(counts, ids, IGNORED))


def _rendered(chat: Chat, tokenizer: Any) -> list[tuple[str, list[tuple[int, int]]]]:
    """The conversation as text, and where its answers are.

    An answer is what the template adds to the prompt for it. Some templates rewrite an answer once
    another turn follows, and such an answer is then an example of its own.
    """
    if not tokenizer.chat_template:
        raise InvalidValueError(
            "the line has messages, but the model's tokenizer has no chat template",
            hint='tune an instruct model, or write "prompt" and "completion" as strings',
            where=chat.where,
        )

    def render(count: int, prompting: bool) -> str:
        try:
            text: str = tokenizer.apply_chat_template(
                chat.messages[:count], chat.tools, tokenize=False, add_generation_prompt=prompting
            )
        except Exception as error:  # a template may raise anything
            message = f"the chat template refuses these messages: {first_line(error)}"
            raise InvalidValueError(message, where=chat.where) from None
        return text

    found: list[tuple[str, list[tuple[int, int]]]] = []
    for place in reversed(chat.answers):
        if place == 0:
            raise InvalidValueError("the first message answers nothing", where=chat.where)
        text = render(place + 1, False)
        span = len(os.path.commonprefix([render(place, True), text])), len(text)  # noqa: RUF071
        if found and found[-1][0].startswith(text):
            found[-1][1].append(span)
        else:
            found.append((text, [span]))
    return found[::-1]


class LengthBatches:
    """Batches of neighbours in length, so that little is padding.

    Padding comes last and has no label, so a causal model needs no mask. If there is an `epoch`,
    the order of the batches is drawn from it, and so is the same when a run is resumed.
    """

    def __init__(self, examples: Sequence[Tokenized], size: int, seed: int = 0) -> None:
        self.dataset = [(each.ids, each.labels) for each in examples]  # `fit` knows the data by it
        self.epoch: Callable[[], int] | None = None
        mixed = generator(seed).permutation(len(examples))
        by_length = sorted((examples[n] for n in mixed), key=lambda each: len(each.ids))
        self._batches = [by_length[at : at + size] for at in range(0, len(by_length), size)]
        self._seed = seed

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        order = np.arange(len(self))
        if self.epoch is not None:
            generator(self._seed, self.epoch(), 1).shuffle(order)
        return (_padded(self._batches[number]) for number in order)


def _padded(examples: Sequence[Tokenized]) -> dict[str, Array]:
    shape = len(examples), max(len(each.ids) for each in examples)
    ids, labels = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    for row, each in enumerate(examples):
        ids[row, : len(each.ids)], labels[row, : len(each.ids)] = each.ids, each.labels
    return {"input_ids": ids, "labels": labels}
