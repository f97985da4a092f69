"""Small tokenizers that are built as those of gated models are, and real ones from the hub."""

import json
from functools import cache

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from corpora import sentences
from treadle import Refused
from treadle_plugins.tokenizers import HF

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"

SAMPLES = [
    "Hello, World! It's 2024: pay $1,234.56",
    "  indented\n\n\tand trailing  ",
    "naïve café 日本語 😀",
    "investigate the gate 1234567",
]


@cache
def real(name):
    """The tokenizer of a model on the hub. If the hub doesn't serve it, the test is skipped."""
    try:
        return HF(path=name).build(())
    except Refused as error:
        if "can't be reached" not in str(error) and "gated, private or missing" not in str(error):
            raise
        pytest.skip(f"{name} can't be downloaded")


def _saved(folder, tokenizer, start, **config):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))]
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": start, **config}))
    return str(folder)


def llama3_like(folder):
    """Byte-level, with `ignore_merges`, and special tokens after the vocabulary and not in it."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    words = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+")
    tokenizer.pre_tokenizer = pre.Sequence(
        [pre.Split(words, "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=280, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(sentences(100), trainer)
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    config = {"eos_token": "<|eot_id|>", "chat_template": "{{ messages[0].content }}<|eot_id|>"}
    return _saved(folder, tokenizer, "<|begin_of_text|>", **config)


def llama2_like(folder):
    """SentencePiece-style: no pre-tokenizer, a space before each text, and bytes as fallback."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("a", "t"), ("i", "n")]
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges), "▁"]
    vocab = {token: index for index, token in enumerate(tokens + list(map(chr, range(33, 127))))}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*back, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(special)
    return _saved(folder, tokenizer, "<s>", eos_token="</s>", tokenizer_class="LlamaTokenizer")
