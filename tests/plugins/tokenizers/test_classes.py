"""A folder's class, options and added tokens are honoured, or refused by name."""

import json
import random

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import commands_here
import tokenizer_classes as classes
from corpora import sentences
from tokenizer_classes import TEXTS
from treadle import Refused
from treadle_plugins.tokenizers import BPE, HF, WordPiece

UNIGRAM, SENTENCEPIECE_BPE = ("unigram", "spiece.model"), ("bpe", "tokenizer.model")


def read(path):
    return HF(path=str(path)).build(())


def assert_agrees(folder):
    theirs, codec = transformers.AutoTokenizer.from_pretrained(folder), read(folder)
    assert [codec.encode(text) for text in TEXTS] == theirs(
        TEXTS, add_special_tokens=False
    ).input_ids
    return codec, theirs


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "files", "settings"),
    [
        ("BertTokenizer", "pieces", {"do_lower_case": True, "strip_accents": False}),
        ("RobertaTokenizer", "bytes", {"add_prefix_space": True}),
        ("Qwen2Tokenizer", "bytes", {}),
        ("CLIPTokenizer", "word_ends", {}),
        ("LlamaTokenizer", SENTENCEPIECE_BPE, {}),
        ("XLNetTokenizer", UNIGRAM, {}),
    ],
)
def test_ids_are_those_of_the_class(name, files, settings, tmp_path):
    old = classes.save(tmp_path / "old", name, files, added=["netlist"], **settings)
    codec, theirs = assert_agrees(old)
    assert theirs.convert_tokens_to_ids("netlist") in codec.encode(TEXTS[-1])
    theirs.save_pretrained(tmp_path / "new")
    assert_agrees(tmp_path / "new")
    (out := tmp_path / "out").mkdir()
    codec.save(out)
    assert assert_agrees(out)[1].padding_side == theirs.padding_side
    assert read(out).fingerprint() == codec.fingerprint()
    saved = json.loads((out / "tokenizer_config.json").read_text())
    assert not isinstance(saved.get("extra_special_tokens"), list)  # transformers 4 fails on one.
    assert saved.get("add_prefix_space") == settings.get("add_prefix_space")


def test_options_win_over_a_tokenizer_json_that_contradicts_them(tmp_path):
    old = classes.save(tmp_path / "old", "BertTokenizer", "pieces", do_lower_case=False)
    transformers.AutoTokenizer.from_pretrained(old).save_pretrained(new := tmp_path / "new")
    edit(new / "tokenizer_config.json", do_lower_case=True)
    codec, _ = assert_agrees(new)
    assert codec.encode("The") == codec.encode("the")


def test_a_tokenizer_json_does_not_excuse_a_class_in_python(tmp_path):
    old = classes.save(tmp_path / "old", "BertTokenizer", "pieces", do_lower_case=False)
    codec = read(old)
    codec.save(old)
    edit(old / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(Refused, match="BertJapaneseTokenizer"):
        read(old)
    edit(old / "tokenizer_config.json", tokenizer_class="NewerTokenizer")
    assert read(old).fingerprint() == codec.fingerprint()


def test_the_models_config_can_name_the_class(tmp_path):
    folder = classes.save(tmp_path / "old", None, "bytes")
    as_gpt2 = read(folder)
    (folder / "config.json").write_text('{"model_type": "qwen2"}')
    assert assert_agrees(folder)[0].encode(TEXTS[2]) != as_gpt2.encode(TEXTS[2])


def test_an_end_token_that_the_vocabulary_lacks_is_appended(tmp_path):
    folder = classes.save(tmp_path / "old", "GPT2Tokenizer", "bytes", eos_token="<|stop|>")
    codec, theirs = assert_agrees(folder)
    assert codec.vocabulary()[theirs.eos_token_id] == "<|stop|>"


@pytest.mark.parametrize(
    ("name", "files", "settings", "said"),
    [
        ("BertJapaneseTokenizer", "pieces", {}, "BertJapaneseTokenizer.*Python"),
        ("MadeUpTokenizer", "bytes", {}, "MadeUpTokenizer.*never run"),
        ("T5Tokenizer", "pieces", {}, "T5Tokenizer"),
        ("BertTokenizer", "pieces", {}, "Set do_lower_case"),
        ("BertTokenizer", "pieces", {"never_split": ["a-b"]}, "never_split"),
        (None, "word_ends", {}, "merges.txt is.*Name its class"),
        (None, "pieces", {"added": ["[CLS]"]}, "added_tokens.json gives it"),
    ],
)
def test_what_cannot_be_honoured_is_named(name, files, settings, said, tmp_path):
    with pytest.raises(Refused, match=said):
        read(classes.save(tmp_path / "old", name, files, **settings))


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_lone_sentencepiece_model_gives_its_own_ids(kind, tmp_path):
    (path := tmp_path / "mine.model").write_bytes(classes.sentencepiece_model(kind))
    theirs, codec = sentencepiece.SentencePieceProcessor(model_file=str(path)), read(path)
    assert [codec.encode(text) for text in TEXTS] == theirs.encode(TEXTS)
    assert codec.special.end == theirs.eos_id()


def unigram(folder, pieces):
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    scored = [(token, 0.0) for token in special] + [(piece, -5.0) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(special)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_unigram_model_leaves_special_text_as_text(tmp_path):
    codec = read(unigram(tmp_path / "in", ["▁", *"<>/spadmkun4"]))
    words = ["<s>", "</s>", "<pad>", "<mask>", "<unk>", "4", "a", " a"]
    texts = ["".join(random.Random(seed).choices(words, k=6)) for seed in range(50)]
    assert not codec.special.all & {*codec.encode_batch(texts)[0].tolist()}
    for text in texts:
        spelt = "".join(codec.vocabulary()[index] for index in codec.encode(text))
        assert spelt.replace("▁", " ").strip() == text.strip()
    assert codec.fingerprint() != codec.definition.fingerprint  # Which it was, with other ids.


def test_merges_cannot_make_a_special_token(tmp_path):
    vocab = {token: index for index, token in enumerate(["</s>", *"</s>", "</", "s>"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("<", "/"), ("s", ">"), ("</", "s>")]))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert read(tmp_path).encode("</s>") == [vocab["</"], vocab["s>"]]


def test_a_combining_mark_continues_its_word(tmp_path):
    codec = read(unigram(tmp_path / "in", ["▁क", "ि", "ताब", "▁கு", "றை", "்", ","]))
    flags = codec.continues_word()[codec.encode("किताब குறை்,")]
    assert flags.tolist() == [False, True, True, False, True, True, False]


@pytest.mark.parametrize(("word", "level"), [("芯片", "warning: "), ("a " * 200 + "芯", "")])
def test_prepare_reports_unknown_tokens(word, level, tmp_path):
    folder = unigram(tmp_path / "in", ["▁", "▁a", *"0123456789"])
    rows = (json.dumps({"text": f"{word} {number}"}) for number in range(40))
    (tmp_path / "texts.jsonl").write_text("\n".join(rows))
    data = ["data=text", f"data.paths={tmp_path / 'texts.jsonl'}"]
    ended = commands_here.treadle(
        "prepare", "quickstart", *data, "tokenizer=hf", f"tokenizer.path={folder}"
    )
    (line,) = (line for line in ended.err.splitlines() if "'<unk>', the unknown token" in line)
    assert line.startswith(f"{level}tokenizer: ")


def test_the_mask_of_bpe_takes_the_space_before_it(tmp_path):
    codec = BPE(vocab_size=300).build(sentences(100))
    codec.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs("the <|mask|>").input_ids == [*codec.encode("the"), codec.special.mask]
    assert codec.decode(codec.encode("the <|mask|>")) == "the <|mask|>"
    assert codec.fingerprint() == "e053e00f06073685674018d81ea91e75"  # As before the mask did so.


def test_wordpiece_is_deterministic_and_spells_its_corpus(tmp_path):
    texts = [*sentences(300), *TEXTS]
    codec, again = (WordPiece(vocab_size=999).build(order) for order in (texts, texts[::-1]))
    assert codec.fingerprint() == again.fingerprint()
    ids = codec.encode_batch(texts)[0]
    assert codec.vocabulary().index("[UNK]") not in ids
    assert len(ids) < sum(map(len, texts)) / 2
    codec.reference.model.save(str(tmp_path))
    berts = transformers.BertTokenizer.from_pretrained(tmp_path, do_lower_case=False)
    assert [codec.encode(text) for text in TEXTS] == berts(
        TEXTS, add_special_tokens=False
    ).input_ids
    lower = WordPiece(vocab_size=300, lowercase=True).build(texts)
    assert lower.size == 300
    assert lower.encode("The CAFÉ") == lower.encode("the café") != lower.encode("the cafe")
