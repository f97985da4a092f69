"""Compares `tokenizer=hf` with transformers' tokenizer classes, on text in several scripts.

python tests/benchmarks/tokenizer_agreement.py [FOLDER_WITH_TRANSFORMERS_4]

Each class is tried as it comes, with added tokens, and with an option changed; and each of those
without and with a tokenizer.json. What Treadle saves is then loaded by transformers 5, and by 4.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import transformers

from treadle import Refused
from treadle_plugins.tokenizers import HF

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from tokenizer_classes import TEXTS, save

CLASSES = {
    "pieces": "Bert DistilBert Electra MobileBert MPNet Funnel LayoutLM BertJapanese RoFormer "
    "ProphetNet",
    "bytes": "GPT2 Roberta Bart Longformer Qwen2 GPTNeoX CodeGen Deberta Cohere Blenderbot",
    "word_ends": "CLIP OpenAIGPT Herbert CTRL",
    ("bpe", "tokenizer.model"): "Llama CodeLlama Gemma",
    ("unigram", "spiece.model"): "T5 Albert XLNet BigBird Pegasus BertGeneration",
    ("unigram", "sentencepiece.bpe.model"): "XLMRoberta Camembert MBart",
    ("unigram", "spm.model"): "DebertaV2",
}
LOAD_SAVED = """
import json, sys, transformers
texts, cases = json.load(sys.stdin)
wrong = [
    folder for folder, ids in cases.items()
    if transformers.AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False).input_ids != ids
]
print(f"transformers {transformers.__version__} gives the same ids for", len(cases) - len(wrong), "of", len(cases), "saved", *wrong)
"""  # noqa: E501


def compare(folder, theirs, saved):
    try:
        codec = HF(path=str(folder)).build(())
    except Refused as error:
        return "refused", str(error).replace(str(folder), "")[:150]
    if theirs is None:
        return "DIFFERENT", "transformers can't load it"
    ids = [codec.encode(text) for text in TEXTS]
    for text, ours in zip(TEXTS, ids, strict=True):
        if ours != theirs.encode(text, add_special_tokens=False):
            return "DIFFERENT", repr(text)
    (out := folder.with_name(f"{folder.name}-saved")).mkdir()
    codec.save(out)
    saved[str(out)] = ids
    return "equal", ""


def folders(root, name, files):
    """Each folder to try, with the class's own reading of it."""
    cased = {"do_lower_case": False} if files == "pieces" else {}
    option = (
        {"do_lower_case": True} if files == "pieces" else {"add_prefix_space": files == "bytes"}
    )
    variants = {"plain": cased, "added": {**cased, "added": ["netlist"]}, "option": option}
    for variant, settings in variants.items():
        old = save(root / f"{name}-{variant}", f"{name}Tokenizer", files, **settings)
        try:
            theirs = transformers.AutoTokenizer.from_pretrained(old)
            theirs.encode(TEXTS[0])
        except Exception:  # It needs a package that isn't installed.
            yield old, None
            continue
        yield old, theirs
        new = old.with_name(f"{old.name}-json")
        theirs.save_pretrained(new)
        yield new, transformers.AutoTokenizer.from_pretrained(new)


def main(root):
    transformers.logging.set_verbosity_error()
    totals, classes, saved = Counter(), Counter(), {}
    for files, names in CLASSES.items():
        for name in names.split():
            results = {
                f.name: compare(f, theirs, saved) for f, theirs in folders(root, name, files)
            }
            verdicts = Counter(verdict for verdict, _ in results.values())
            totals += verdicts
            classes[" and ".join(sorted(verdicts))] += 1
            causes = {cause: case for case, (_, cause) in results.items() if cause}
            print(f"{name}: {dict(verdicts)}", *(f"\n    {v}: {k}" for k, v in causes.items()))
    print(f"Classes: {dict(classes)}. Folders: {dict(totals)}.")
    for path in ("", *sys.argv[1:]):
        subprocess.run(
            [sys.executable, "-c", LOAD_SAVED],
            input=json.dumps([TEXTS, saved]).encode(),
            env=os.environ | {"PYTHONPATH": path, "TRANSFORMERS_VERBOSITY": "error"},
            check=True,
        )
    return int("DIFFERENT" in totals)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
