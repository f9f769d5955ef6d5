"""Reading a file of examples. Every fault is reported with its line."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from gradsmith.errors import InvalidValueError
from gradsmith.files import reading
from gradsmith.names import listed

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = 'a line has "text", or "prompt" and "completion", or "messages"'
_ONE_A_LINE = "write one whole JSON object on each line"


class Text(NamedTuple):
    """Without a `prompt`, all of it is learnt."""

    where: str
    prompt: str | None
    completion: str


class Chat(NamedTuple):
    where: str
    messages: list[dict[str, Any]]
    answers: list[int]  # the places of the messages to learn
    tools: Any = None


Record = Text | Chat


def read_records(path: Path) -> list[Record]:
    with reading(path):
        content = path.read_bytes()
    numbered = [(f"{path}:{n}", line) for n, line in enumerate(content.splitlines(), 1)]
    texts = [(where, _decoded(line, where)) for where, line in numbered]
    if path.suffix.lower() == ".txt":
        records: list[Record] = [Text(str(path), None, "\n".join(text for _, text in texts))]
    else:
        records = [_record(_parsed(text, where), where) for where, text in texts if text.strip()]
    records = [each for each in records if isinstance(each, Chat) or each.completion.strip()]
    if not records:
        raise InvalidValueError(f"{path} has no examples")
    return records


def _decoded(line: bytes, where: str) -> str:
    try:
        if b"\0" not in line:  # as every line of UTF-16 has
            return line.decode("utf-8-sig")
    except UnicodeError:
        pass
    raise InvalidValueError("the line is not UTF-8 text", hint="save it as UTF-8", where=where)


def _parsed(text: str, where: str) -> dict[str, Any]:
    if text.lstrip().startswith("["):
        raise InvalidValueError("the line begins a JSON array", hint=_ONE_A_LINE, where=where)
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        message = f"the line is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise InvalidValueError(message, hint=_ONE_A_LINE, where=where) from None
    except UnicodeError:
        raise InvalidValueError("the line has half of a \\u escape's pair", where=where) from None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InvalidValueError("the line is not a JSON object", hint=_ONE_A_LINE, where=where)
    # A table that is written as JSON has null for the columns that a row lacks.
    return {key: each for key, each in value.items() if each is not None}


def _record(fields: dict[str, Any], where: str) -> Record:
    match fields:
        case {"messages": messages}:
            return _chat(messages, 0, fields, where)
        case {"prompt": list(prompt), "completion": list(completion)}:
            return _chat(prompt + completion, len(prompt), fields, where)
        case {"prompt": str(prompt), "completion": str(completion)}:
            if not completion.strip():
                raise InvalidValueError("the completion is empty", where=where)
            return Text(where, prompt, completion)
        case {"prompt": _, "completion": _}:
            fault = "the prompt and the completion must both be strings, or lists of messages"
        case {"prompt": _} | {"completion": _}:
            fault = "the line has only one of a prompt and a completion"
        case {"text": str(text)}:
            return Text(where, None, text)
        case {"text": text}:
            fault = f"the text must be a string, not {text!r:.40}"
        case _:
            keys = listed(map(repr, fields))
            fault = f"the line has the keys {keys}" if fields else "the line has no value but null"
    raise InvalidValueError(fault, hint=_FORMS, where=where)


def _chat(given: Any, first_answer: int, fields: dict[str, Any], where: str) -> Chat:
    if not isinstance(given, list):
        raise InvalidValueError(f"the messages must be a list, not {given!r:.40}", where=where)
    messages = [_message(each, number, where) for number, each in enumerate(given, 1)]
    answers = [
        place
        for place, message in enumerate(messages)
        if place >= first_answer and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        raise InvalidValueError('there is no message of the "assistant" to learn', where=where)
    for place in answers:
        if not messages[place]["content"].strip() and not messages[place].get("tool_calls"):
            raise InvalidValueError(f"message {place + 1} is an empty answer", where=where)
    return Chat(where, messages, answers, fields.get("tools"))


def _message(given: Any, number: int, where: str) -> dict[str, Any]:
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise InvalidValueError(
            f'message {number} needs a "role" that is one of {listed(_ROLES)}',
            hint='write it as {"role": "user", "content": "..."}',
            where=where,
        )
    content = given.get("content")
    if content is None and given.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        parts = [each.get("text") if isinstance(each, dict) else None for each in content]
        content = "".join(map(str, parts)) if all(isinstance(x, str) for x in parts) else None
    if not isinstance(content, str):
        raise InvalidValueError(f'message {number} needs a "content" that is text', where=where)
    return given | {"content": content}
