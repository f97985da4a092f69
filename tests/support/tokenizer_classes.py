"""Small tokenizers of transformers' classes, in the files that each had before tokenizer.json."""

import io
import json
from functools import cache

import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "The clock tree isn't built until Placement ends: 1,234.56 ns (or 2024000).",
    "  def f(x):\n\t\treturn x  \r\n\n    ",
    "Übung, café and cafe\u0301; ﬁnal Ⅻ ² İstanbul",
    "Синтез тактового дерева. Σχεδίαση κυκλωμάτων.",
    "半導体の設計では、電力と面積を考慮する。芯片设计 반도체 설계",
    "अर्धचालक परिपथों की रूपरेखा குறைக்கடத்தி ออกแบบวงจร",
    "تصميم الدوائر ٣٤ עיצוב 👩‍🔬",
    "the netlist, a Netlist and subnetlists of the floorplan",
]
_CORPUS = [*TEXTS[:-1], *(text.lower() for text in TEXTS[:-1]), "the net list of a floor plan"] * 4
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>", "<|startoftext|>"]
_BERT_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@cache
def _trained(kind):
    special = [*_BERT_SPECIAL, *_SPECIAL]
    settings = {"vocab_size": 520, "special_tokens": special, "show_progress": False}
    if kind == "pieces":
        tokenizer, trainer = Tokenizer(models.WordPiece()), trainers.WordPieceTrainer(**settings)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        if kind == "word_ends":
            settings["end_of_word_suffix"] = "</w>"
        trainer = trainers.BpeTrainer(
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings
        )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


@cache
def sentencepiece_model(kind):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=written,
        model_type=kind,
        vocab_size=520,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=kind == "bpe",
        normalization_rule_name="identity" if kind == "bpe" else "nmt_nfkc",
        minloglevel=2,
    )
    return written.getvalue()


def save(folder, name, files, added=(), **config):
    """`files` is `pieces`, `bytes`, `word_ends`, or a SentencePiece type and a file's name."""
    folder.mkdir(parents=True)
    if isinstance(files, str):
        _trained(files).model.save(str(folder))
        size = _trained(files).get_vocab_size()
    else:
        (folder / files[1]).write_bytes(model := sentencepiece_model(files[0]))
        size = len(sentencepiece.SentencePieceProcessor(model_proto=model))
    if added:
        ids = {token: index for index, token in enumerate(added, size)}
        (folder / "added_tokens.json").write_text(json.dumps(ids))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, **config}))
    return folder
