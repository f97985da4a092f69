"""Finds a chat template, and renders it as transformers would."""

from __future__ import annotations

import datetime
import json
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle import Refused
from treadle_plugins.datasets.chats.messages import BadChat, Message
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.pretrained import read_pretrained

KEY = "data.template"
PINNED_DATE = datetime.datetime(2024, 7, 26)
"""What templates are told is today. Llama's own fall back on this date."""

Source: TypeAlias = str | list[dict[str, str]]
"""As in tokenizer_config.json: one template, or several with names."""

# Replies end with the token that ended documents in pretraining. A base model already knows that
# one, whereas the rows of markers such as <|im_end|> are often untrained, and LoRA leaves them so.
_DEFAULT = r"""{{- START }}
{%- if tools %}
    {{- '### Tools\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {%- if message.role == 'assistant' %}{{ END }}{% endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant\n' }}{% endif %}"""


def find_template(setting: str | None, definition: Definition) -> Source:
    """What `setting` names, or else the tokenizer's own template, or else the default."""
    if setting is None:
        return definition.config.get("chat_template") or default_template(definition)
    if "{{" in setting or "{%" in setting:
        return setting
    path = Path(setting)
    if path.suffix in (".jinja", ".j2") or (path.is_file() and path.suffix != ".json"):
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise Refused(f"{KEY}: can't read {path}: {error}") from None
    model = str(path.parent) if path.is_file() else setting
    found: Source | None = read_pretrained(model, KEY).config.get("chat_template")
    if not found:
        raise Refused(f"{KEY}: {setting} has no chat template. Name a chat model or a .jinja file.")
    return found


def default_template(definition: Definition) -> str:
    if (end := definition.end or definition.named("eos_token")) is None:
        raise Refused(
            f"{KEY}: the tokenizer has no chat template, and no token to end a reply with. Name "
            "one of its special tokens with tokenizer.eos=TOKEN."
        )
    start, end = (json.dumps(token or "", ensure_ascii=False) for token in (definition.start, end))
    return _DEFAULT.replace("{{ END }}", f"{{{{ {end} }}}}").replace("START", start, 1)


class Template:
    """A template is code that came with a model, so it runs in Jinja's sandbox."""

    def __init__(self, source: Source, definition: Definition) -> None:
        named = {"default": source} if isinstance(source, str) else _by_name(source)
        self.variables = {
            role: token
            for role, token in definition.config.items()
            if role.endswith("_token") and isinstance(token, str)
        }
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": PINNED_DATE.strftime}
        environment.globals |= self.variables
        try:
            self._plain = environment.from_string(named["default"])
            self._for_tools = self._plain
            if "tool_use" in named:
                self._for_tools = environment.from_string(named["tool_use"])
        except TemplateSyntaxError as error:
            fault = f"line {error.lineno} of the chat template is not valid Jinja"
            raise Refused(f"{KEY}: {fault}: {error.message}") from None

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        """With `prompt`, the text goes on to the header of the next reply."""
        template = self._for_tools if tools else self._plain
        try:
            return template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # A template fails in any way that Python can.
            fault = f"the chat template refuses this chat: {str(error).rstrip('.')!r}"
            fix = f"Mend it, choose another {KEY}"
            raise BadChat(fault, "chats that the template refuses", fix) from None


def _by_name(templates: list[dict[str, str]]) -> dict[str, str]:
    named = {each["name"]: each["template"] for each in templates}
    if "default" not in named:
        raise Refused(
            f"{KEY}: the tokenizer has the templates {', '.join(named)}, but no default. Save the "
            f"one that you want as a file, and give {KEY}=FILE.jinja"
        )
    return named


class _GenerationTag(Extension):
    """Lets `{% generation %}` pass. Replies are found without it, as most templates lack it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
