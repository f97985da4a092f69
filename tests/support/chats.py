"""Small chats, and tokenizers with templates that behave as those of well-known models do."""

import json
import random
from dataclasses import replace

from treadle import Window, Workspace
from treadle.data import prepare_data
from treadle_plugins.tokenizers import HF, Bytes
from treadle_plugins.tokenizers.byte_level import added_token
from treadle_plugins.tokenizers.codec import JsonCodec

# `generation` marks what transformers should take for targets. Treadle doesn't look at it.
TURNS = r"""
{%- if tools %}{{ '<|turn|>tools\n' + tools | tojson + '<|over|>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|turn|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' %}
        {%- generation %}
        {{- m.content | trim }}
        {%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}
        {{- '<|over|>' }}
        {%- endgeneration %}
    {%- else %}{{ m.content + '<|over|>' }}{% endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\n' }}{% endif %}"""

# Only the last question gets the system prompt, so no prompt but the last is a prefix of the chat.
MOVES_SYSTEM = r"""
{%- set asked = messages | selectattr('role', 'eq', 'user') | list %}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {{- '<|turn|>' }}
        {%- if m is sameas asked[-1] and messages[0].role == 'system' %}
            {{- messages[0].content }}
        {%- endif %}
        {{- m.content + '<|over|>' }}
    {%- elif m.role == 'assistant' %}
        {%- generation %}{{ ' ' + m.content + eos_token }}{% endgeneration %}
    {%- endif %}
{%- endfor %}"""

WORDS = ["wire", "clock", "é", "net", "日本", "\n", "pin"]


def codec_with(template=TURNS):
    """Bytes, with the markers `<|turn|>` and `<|over|>`."""
    plain = Bytes().build(())
    markers = [added_token(t, plain.size + i) for i, t in enumerate(("<|turn|>", "<|over|>"))]
    spec = {**plain.definition.spec, "added_tokens": [*plain.definition.added, *markers]}
    config = {**plain.definition.config, **({"chat_template": template} if template else {})}
    return JsonCodec(replace(plain.definition, spec=spec, config=config))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def phrase(rng, most=3):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most))) + rng.choice("abcdefgh")


def random_chats(count, seed=0, turns=2):
    rng = random.Random(seed)
    roles = ["user", "assistant"]
    return [
        {"messages": [say(role, phrase(rng)) for role in roles * rng.randint(1, turns)]}
        for _ in range(count)
    ]


def random_pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": phrase(rng), "chosen": f"yes {phrase(rng)}", "rejected": f"no {phrase(rng)}"}
        for _ in range(count)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return str(path)


def prepare(dataset, folder, codec=None):
    """The adapted codec, and what was prepared."""
    (saved := folder / "tokenizer").mkdir(exist_ok=True)
    (codec or codec_with()).save(saved)
    return prepare_data(dataset, HF(path=str(saved)), Workspace(cache=folder / "cache"))


def stored(dataset, folder, codec=None):
    """Each training record's arrays, as lists."""
    codec, prepared = prepare(dataset, folder, codec)
    records = dataset.stored(prepared, codec, "train")
    return [{k: v.tolist() for k, v in records[i].items()} for i in range(len(records.lengths))]


def samples(dataset, folder, length, seed=0):
    codec, prepared = prepare(dataset, folder)
    return dataset.open(prepared, codec, "train", Window(length, 1), seed)
