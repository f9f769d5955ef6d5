import numpy as np
import pytest

import gradsmith as gs
from gradsmith.cli.finetune.records import Chat, Text
from gradsmith.cli.finetune.tokens import LengthBatches, tokenized
from tests.cli.finetune.tokenizer import TEMPLATE, by_characters

TURNS = zip(["system", *["user", "assistant"] * 2], ["s", "q", "x|one", "r", "y|two"], strict=True)
CHAT = Chat("f:1", [{"role": role, "content": text} for role, text in TURNS], [2, 4])


def shown(record, template=TEMPLATE, length=99):
    """Each example's text, and the part of it that has labels."""
    tokenizer = by_characters(template)
    found = tokenized(record, tokenizer, length)
    return [(tokenizer.decode(ids), tokenizer.decode(y[y != -100])) for _, ids, y in found]


def test_the_loss_is_on_the_answers_and_their_ends():
    assert shown(Text("f:1", "2+2=", "4")) == [("<bos>2+2=4<end>", "4<end>")]
    text = "[s]s<end>[u]q<end>[a]x|one<end>[u]r<end>[a]y|two<end>"
    assert shown(CHAT) == [(text, "x|one<end>y|two<end>")]


def test_an_answer_that_the_template_rewrites_later_is_an_example_of_its_own():
    forgetful = TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('|')[-1]"
    )
    assert shown(CHAT, forgetful) == [
        ("[s]s<end>[u]q<end>[a]x|one<end>", "x|one<end>"),
        ("[s]s<end>[u]q<end>[a]one<end>[u]r<end>[a]y|two<end>", "y|two<end>"),
    ]


def test_every_token_of_a_long_text_is_predicted_once():
    windows = [text for text, _ in shown(Text("f:1", None, "abcdefg"), length=4)]
    assert windows == ["<bos>abc", "cdef", "fg<end>"]


def test_a_template_that_is_missing_or_refuses_names_the_line():
    for template, message in (
        (None, "no chat template"),
        ("{{ raise_exception('no') }}", "refuses"),
    ):
        with pytest.raises(gs.Error, match=message) as caught:
            shown(CHAT, template)
        assert caught.value.where == "f:1"


def test_batches_are_of_neighbours_in_length_in_an_order_for_each_epoch():
    tokenizer, lengths = by_characters(), np.random.default_rng(0).permutation(24) + 1
    examples = [x for n in lengths for x in tokenized(Text("", "", "a" * n), tokenizer, 99)]
    batches, orders = LengthBatches(examples, 2), []
    for epoch in (0, 1, 0):
        batches.epoch = lambda epoch=epoch: epoch
        orders.append([(batch["labels"] != -100).sum(1).tolist() for batch in batches])
    assert sorted(orders[0]) == sorted(orders[1]) == [[n, n + 1] for n in range(2, 26, 2)]
    assert orders[0] == orders[2] != orders[1]
