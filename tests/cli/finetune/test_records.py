import json

import pytest

import gradsmith as gs
from gradsmith.cli.finetune.records import read_records

USER, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "héllo\u2028"}
GOOD = [{"text": "a"}, {"prompt": "b", "completion": "c"}, {"messages": [USER, ANSWER]}]


def read(tmp_path, content, name="data.jsonl"):
    (tmp_path / name).write_bytes(content)
    return [tuple(record[1:]) for record in read_records(tmp_path / name)]


def test_files_as_they_are_saved_read_alike(tmp_path):
    expected = [(None, "a"), ("b", "c"), ([USER, ANSWER], [1], None)]
    nulls = dict.fromkeys(["text", "prompt", "completion", "messages"]) | {"id": 3}
    for rows in (GOOD, [nulls | row for row in GOOD]):
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
        for text in ("\n".join(lines), "\ufeff" + "\r\n\r\n".join(lines) + "\r\n \r\n"):
            assert read(tmp_path, text.encode()) == expected
    assert read(tmp_path, b"one\r\n\r\ntwo\r\n", "book.txt") == [(None, "one\n\ntwo")]


def test_only_the_completion_and_weighted_answers_are_learnt(tmp_path):
    rows = [
        {"prompt": [USER, ANSWER, USER], "completion": [ANSWER]},
        {"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER]},
    ]
    found = read(tmp_path, "\n".join(map(json.dumps, rows)).encode())
    assert [answers for _, answers, _ in found] == [[3], [3]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut off', "not JSON: Unterminated string starting at column 10"),
        (b'[{"text": "a"}]', "begins a JSON array"),
        (b'"a"', "not a JSON object"),
        (b'{"text": null}', "no value but null"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of"),
        (b'{"text": 3}', "must be a string"),
        (b'{"question": "a"}', "has the keys 'question'"),
        (b'{"prompt": "a", "text": "b"}', "only one of"),
        (b'{"prompt": "a", "completion": " "}', "completion is empty"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', 'no message of the "assistant"'),
        (b'{"messages": [{"role": "Assistant", "content": "a"}]}', 'message 1 needs a "role"'),
        (b'{"messages": [{"role": "user", "content": [{"image": "a"}]}]}', 'needs a "content"'),
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line, message):
    with pytest.raises(gs.Error, match=message) as caught:
        read(tmp_path, b'{"text": "a"}\n\n' + line)
    assert caught.value.where.endswith("data.jsonl:3")
