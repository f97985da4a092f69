"""Ids and targets with well-known models' own chat templates, against transformers'.

    python tests/benchmarks/chat_templates.py TEMPLATES oasst-trees.jsonl

TEMPLATES is the folder `trl/chat_templates` of TRL. Each `NAME_training.jinja` there marks the
replies, which gives a reference for the targets. SmolLM2 has its real tokenizer. The others get a
small one of their kind, with their special tokens.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from treadle import Workspace
from treadle_plugins.datasets import Chat
from treadle_plugins.tokenizers import HF

LLAMA = "<|begin_of_text|> <|eot_id|> <|start_header_id|> <|end_header_id|> <|eom_id|>"
QWEN = "<|endoftext|> <|im_end|> <|im_start|>"
GEMMA = "<bos> <eos> <start_of_turn> <end_of_turn>"
PHI = "<s> <|endoftext|> <|system|> <|user|> <|assistant|> <|end|>"
# For each template: whether its tokenizer is byte-level, and its special tokens, bos and eos first.
FAMILIES = {
    "llama3_1": (True, LLAMA),
    "qwen2_5": (True, QWEN),
    "qwen3": (True, QWEN),
    "gemma": (False, GEMMA),
    "gemma3": (False, GEMMA),
    "mistral": (False, "<s> </s>"),
    "phi3": (False, PHI),
    "phi4_mini": (True, PHI),
    "smollm2": None,
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def conversations(trees):
    """The first path through each tree, every other one with a system prompt; and tool chats."""
    rows = []
    for number, line in enumerate(Path(trees).read_text("utf-8").splitlines()[:60]):
        node, messages = json.loads(line)["prompt"], []
        while node:
            messages.append(say(("user", "assistant")[len(messages) % 2], node["text"][:300]))
            node = next(iter(node["replies"]), None)
        system = [say("system", "Be brief.")] if number % 2 else []
        if len(messages) > 1:
            rows.append({"messages": system + messages[: len(messages) // 2 * 2]})
    tools = [{"type": "function", "function": {"name": "area", "parameters": {"type": "object"}}}]
    for cell in ("nand2", "dff µ", 'a "b"'):
        call = {"type": "function", "function": {"name": "area", "arguments": {"cell": cell}}}
        messages = [say("user", f"How large is {cell}?"), say("assistant", "", tool_calls=[call])]
        messages += [say("tool", "3.75"), say("assistant", "It is 3.75 µm².")]
        thanks = [say("user", "Thanks"), say("assistant", "You're welcome.")]
        rows += [{"messages": each, "tools": tools} for each in (messages, messages + thanks)]
    return rows


def small_tokenizer(folder, is_byte_level, special, texts):
    tokenizer, special = Tokenizer(models.BPE()), special.split()
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder, alphabet = decoders.Metaspace(), ["\n", *map(chr, range(33, 256))]
    trainer = trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    strips = "<|end|>" in special  # Phi's markers swallow the space after them.
    tokenizer.add_special_tokens([AddedToken(t, rstrip=strips, normalized=False) for t in special])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": special[0], "eos_token": special[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def difference(tokenizer, ours, reference):
    """What the reference takes for targets and Treadle doesn't, and the other way round."""
    if ours["tokens"].tolist() != reference["input_ids"]:
        pairs = (
            (ours["tokens"], ours["mask"]),
            map(reference.get, ("input_ids", "assistant_masks")),
        )
        texts = [tokenizer.decode([t for t, m in zip(*each, strict=True) if m]) for each in pairs]
        bare = [t.replace("<think>\n\n</think>\n\n", "").replace("|>\n", "|>") for t in texts]
        verdict = "agree but for empty reasoning" if bare[0] == bare[1] else "DIFFER"
        return f"the reference's template renders other ids; the targets {verdict}"
    triples = list(zip(*ours.values(), reference["assistant_masks"], strict=True))
    theirs = sorted({tokenizer.decode([t]) for t, mine, other in triples if other and not mine})
    mine = sorted({tokenizer.decode([t]) for t, mine, other in triples if mine and not other})
    return f"only theirs {theirs}, only ours {mine}" if theirs or mine else "the same targets"


def compare(name, templates, rows, folder):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if FAMILIES[name]:
        texts = [message["content"] for row in rows for message in row["messages"]]
        source = small_tokenizer(folder, *FAMILIES[name], texts)
    stock, marked = (templates / f"{name}{kind}.jinja" for kind in ("", "_training"))
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    chat = Chat(paths=[str(path)], template=str(stock), split=(1, 0), skip_bad=True)
    codec = chat.adapt(HF(path=source).build(()))
    prepared = chat.prepare(codec, Workspace(cache=folder / "cache"))
    records = chat.stored(prepared, codec, "train")
    codec.save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stored = {tuple(records[i]["tokens"].tolist()): records[i] for i in range(len(records.lengths))}
    verdicts = Counter()
    for row in rows:
        chat = {"conversation": row["messages"], "tools": row.get("tools")}
        kind = "tool chats" if "tools" in row else "chats"
        try:
            ids = tokenizer.apply_chat_template(**chat)["input_ids"]
        except Exception:
            verdicts[f"{kind}: transformers refuses them"] += 1
            continue
        if (ours := stored.pop(tuple(ids), None)) is None:
            verdicts[f"{kind}: not stored with transformers' ids"] += 1
            continue
        reference = tokenizer.apply_chat_template(
            **chat, chat_template=marked.read_text(), return_assistant_tokens_mask=True
        )
        verdicts[f"{kind}: the same ids; {difference(tokenizer, ours, reference)}"] += 1
    print(f"{name}: {len(stored)} stored with other ids than transformers'.", *prepared.notes)
    for verdict, count in sorted(verdicts.items()):
        print(f"  {count:3} {verdict}")


if __name__ == "__main__":
    for name in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(sys.argv[1]), conversations(sys.argv[2]), Path(folder))
