"""Asks a tuned model for a reply in the form in which it was tuned."""

from treadle import Codec, Refused
from treadle_plugins.datasets.chats.encoding import ChatEncoder
from treadle_plugins.tokenizers.codec import JsonCodec


class Prompter:
    def __init__(self, codec: Codec) -> None:
        if not isinstance(codec, JsonCodec) or not codec.definition.config.get("chat_template"):
            raise Refused(
                "This model has no chat template, so it was not tuned to chat. Continue a text "
                "with `treadle generate`, or tune it first with data=chat."
            )
        definition = codec.definition
        try:
            encoder = ChatEncoder(definition.config["chat_template"], definition)
            stops = encoder.stops
        except Refused as error:  # It names `data.template`, which `treadle chat` doesn't take.
            raise Refused(f"This model can't chat: {error.reason}") from None
        self.prompt = encoder.prompt
        self.stops = [definition.ids[token] for token in stops]
        """The ids with which a reply ends."""
