"""`treadle chat`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.console import log
from treadle.errors import Refused
from treadle_tools.commands.arguments import CheckpointOption, JsonOption, ModelArgument, print_json
from treadle_tools.inference.terminal import inert

if TYPE_CHECKING:
    from treadle_tools.inference.conversation import Conversation


def chat(
    model: ModelArgument,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    checkpoint: CheckpointOption = "last",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in a reply.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.7,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw from the K likeliest.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Draw from the likeliest that sum to P.")
    ] = 0.9,
    repetition_penalty: Annotated[
        float, typer.Option(min=0.01, help="Above 1, tokens already seen become less likely.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Decides the draws.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Chat with a model. Each line that you type or pipe in is a message; /new starts afresh."""
    from treadle_tools.api.arguments import open_model
    from treadle_tools.inference.conversation import Conversation
    from treadle_tools.inference.generation import Sampling

    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
    )
    trained = open_model(model, checkpoint)
    conversation = Conversation(trained, system and _valid(system, "--system"), sampling, seed)
    if sys.stdin.isatty() and not as_json:
        _converse(conversation)
        return
    exchanged = []
    for message in _messages(conversation, iter(sys.stdin)):
        if as_json:
            exchanged.append({"role": "user", "content": message})
            exchanged.append({"role": "assistant", "content": "".join(conversation.reply(message))})
        else:
            _show(conversation.reply(message))
    if as_json:
        print_json({"messages": exchanged})


def _converse(conversation: Conversation) -> None:
    """At a terminal, Ctrl-C cuts a reply short, and a refused message ends nothing."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` editing and a history.)
    log.info("Type a message. /new starts afresh, and Ctrl-D leaves.")
    while True:
        try:
            for message in _messages(conversation, iter(lambda: input("> "), None)):
                _show(conversation.reply(message))
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except Refused as error:
            log.error(str(error))


def _messages(conversation: Conversation, lines: Iterator[str]) -> Iterator[str]:
    try:
        for line in map(str.strip, lines):
            if line == "/new":
                conversation.turns.clear()
            elif line:
                yield _valid(line, "A message")
    except UnicodeDecodeError:
        raise Refused("A message is not valid UTF-8.") from None


def _valid(text: str, what: str) -> str:
    if text != text.encode(errors="replace").decode():
        raise Refused(f"{what} is not valid UTF-8.")
    return text


def _show(pieces: Iterator[str]) -> None:
    for piece in pieces:
        print(inert(piece), end="", flush=True)
    print()
