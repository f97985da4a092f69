"""Turns the shapes in which chats are saved into the messages that chat templates take."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from treadle.data import digest
from treadle_plugins.datasets.rows import Record, listed, matching

Message: TypeAlias = dict[str, Any]

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
ALPACA_FIELDS = ("instruction", "input", "context", "history")
SHARED_FIELDS = ("system", "tools")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response"), "tool"),
}
_WORDED = ("reasoning_content", "reasoning", "thinking", "content")
_MALFORMED = "chats with a malformed message"
_PYTHON_MESSAGES = re.compile(r"\[\{(?=.*'(role|from)': ')(?=.*'(content|value)': )", re.DOTALL)
"""A list of messages as Python prints it, which is how pandas writes one into a CSV cell."""


class BadChat(Exception):
    """What is wrong with a row, the plural under which such rows are counted, and any advice."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None
    first_target: int = 0
    """Replies before the message with this index are only context."""

    def replies(self) -> list[int]:
        """The indices of the messages to learn from. One that opens the chat answers nothing."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant"
            and index >= max(self.first_target, 1)
            and message.get("weight") != 0
        ]

    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    def subject(self) -> str:
        """All that comes before the first reply."""
        prompt = self.messages[: self.replies()[0]]
        return "\n".join(message["content"] for message in prompt)

    def rewritten(self, rewrite: Callable[[str], str]) -> "Conversation":
        """With `rewrite` applied to each message's content, reasoning and tool calls' arguments."""

        def within(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: within(each) for key, each in value.items()}
            if isinstance(value, list):
                return [within(each) for each in value]
            return rewrite(value) if isinstance(value, str) else value

        def message(given: Message) -> Message:
            new = given | {key: within(given[key]) for key in _WORDED if key in given}
            if "tool_calls" in given:
                new["tool_calls"] = [call(each) for each in given["tool_calls"]]
            return new

        def call(given: dict[str, Any]) -> dict[str, Any]:
            function = given["function"]
            return given | {"function": function | {"arguments": within(function["arguments"])}}

        return replace(self, messages=[message(each) for each in self.messages])

    def compared(self) -> str:
        """The text that duplicates are found by.

        A system prompt or a list of tools counts as one word. Whole, a long one would make all the
        chats that share it look alike.
        """
        lines = [digest(repr(self.tools))] if self.tools else []
        for message in self.messages:
            if message["role"] == "system":
                lines.append(digest(message["content"]))
            else:
                lines += [str(message[key]) for key in _WORDED if key in message]
                lines += [repr(call["function"]) for call in message.get("tool_calls", ())]
        return "\n".join(lines)


def cell(row: Record, field: str) -> Any:
    """A field's value, or None if it is absent or blank."""
    value = row.get(field)
    if value != value or (isinstance(value, str) and not value.strip()):  # pandas writes NaN.
        return None
    # Parquet and Arrow give each object every key that any row has, filled with null.
    return _without_nulls(value) if row.rows.counted_as == "row" else value


def first_cell(row: Record, fields: tuple[str, ...]) -> Any:
    return next((value for field in fields if (value := cell(row, field)) is not None), None)


def is_blank(row: Record) -> bool:
    """Whether a row has cells and all are empty, as spreadsheets leave below a table."""
    if not isinstance(row.value, dict) or row.value.keys() <= set(SHARED_FIELDS):
        return False
    return all(cell(row, field) is None for field in row.value)


def missing(row: Record, wanted: str, column: str | None, fix: str) -> BadChat:
    """The error for a row without its prompt or reply. `column` is where it should be, if known."""
    names = row.value if isinstance(row.value, dict) else ()
    if column and matching(column, names):
        return BadChat(f"the {wanted} in '{column}' is blank", "incomplete rows", "Fill it in")
    if column:
        wanted += f" in '{column}'"
    fault = f"there is no {wanted}, or it is blank; the fields found are {listed(names)}"
    return BadChat(fault, "incomplete rows", fix)


def usual_prompt(row: Record, fields: tuple[str, ...]) -> list[Message]:
    """Alpaca's instruction and input after any earlier exchanges, or else the first of `fields`."""
    if (instruction := cell(row, "instruction")) is None:
        return turns(first_cell(row, fields), "user")
    messages = []
    history = _parsed(cell(row, "history"), "the history") or []
    for exchange in history if isinstance(history, list) else [history]:
        if not isinstance(exchange, list) or len(exchange) != 2:
            fault = f"the history holds {exchange!r:.60}, and not a question with its answer"
            raise BadChat(fault, _MALFORMED)
        messages += turns(exchange[0], "user") + turns(exchange[1], "assistant")
    given = first_cell(row, ("input", "context"))  # Dolly calls it the context.
    return messages + turns(instruction if given is None else f"{instruction}\n\n{given}", "user")


def conversation(row: Record, messages: list[Message], first_target: int = 0) -> Conversation:
    """`messages` with the row's system prompt and tools, if there is a reply to learn from."""
    if (system := cell(row, "system")) and not any(m["role"] == "system" for m in messages):
        messages, first_target = [*turns(system, "system"), *messages], first_target + 1
    tools = _parsed(cell(row, "tools"), "the list of tools") or None
    if tools is not None and not isinstance(tools, list):
        raise BadChat(f"the tools are {tools!r:.60}, which is no list", _MALFORMED)
    chat = Conversation(messages, tools, first_target)
    if not chat.replies():
        raise BadChat("the chat has no reply to learn from", "chats with no reply")
    for index in chat.replies():
        if not any(map(messages[index].get, ("tool_calls", "reasoning_content"))) and (
            not messages[index]["content"].strip()
        ):
            raise BadChat(f"the reply in message {index + 1} is empty", "chats with no reply")
    return chat


def message_list(value: Any) -> list[Message]:
    """The messages in a list, or in a cell that holds one as JSON."""
    value = _parsed(value, "the list of messages")
    if not isinstance(value, list):
        raise BadChat(f"expected a list of messages but found {value!r:.60}", _MALFORMED)
    return [_message(each) for each in value]


def turns(value: Any, role: str) -> list[Message]:
    """The messages in a column that holds either messages, or the text of one with this role."""
    if isinstance(value, str) and _spells_messages(value):
        value = _parsed(value, "the list of messages")
    if isinstance(value, list | dict):
        return message_list(value if isinstance(value, list) else [value])
    return [] if value is None else [{"role": role, "content": _text(value)}]


def _spells_messages(text: str) -> bool:
    """Whether a cell of text is meant as a list of messages, which is how CSV has to hold one."""
    if not text.startswith("["):
        return False
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return bool(_PYTHON_MESSAGES.match(text))
    shapes = ({"role", "content"}, {"from", "value"})
    return bool(value) and all(
        isinstance(each, dict) and any(keys <= each.keys() for keys in shapes) for each in value
    )


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadChat(f"a message is {given!r:.60}, and not a role with its content", _MALFORMED)
    # Templates ask whether a key such as `tool_calls` is there, and not whether it is set.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    name = message.pop("role", None) or message.pop("from", None)
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        fix = "Use system, user, assistant or tool"
        raise BadChat(f"the role {name!r:.40} is unknown", "chats with an unknown role", fix)
    if not given.keys() & {"content", "value", "text", "tool_calls", "function_call"}:
        raise BadChat(f"a message has no content, only {listed(given)}", _MALFORMED)
    content = message.pop("content", message.pop("value", message.pop("text", "")))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":
        content, calls = "", content
    if calls := _parsed(calls, "a tool call"):
        listed_calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call) for call in listed_calls]
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": _text(content), **message}


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON in a string, but templates take an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat(f"the tool call {call!r:.60} names no function", _MALFORMED)
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    called = {"name": function["name"], "arguments": arguments}
    return {**identity, "type": "function", "function": called}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):
        return json.dumps(content)
    if _is_parts(content) and all(isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    fault = f"a message's content is {content!r:.60}, which isn't text"
    raise BadChat(fault, "chats with content that isn't text")


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        fault = f"expected JSON for {what} but found {value!r:.60}"
        fix = "Write it as JSON, with double quotes (from pandas, save the table with to_json"
        raise BadChat(fault, _MALFORMED, f"{fix}(orient='records', lines=True))") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
