import transformers

from commands_here import treadle
from corpora import write_jsonl
from treadle.testing import run

FACTS = {"clock": "ticks", "wire": "carries", "gate": "switches"}


def test_a_bert_trained_with_wordpiece_fills_masks_in_transformers(tmp_path):
    texts = [f"the {noun} {verb} ." for noun, verb in FACTS.items()]
    write_jsonl(tmp_path / "facts.jsonl", texts * 40)
    overrides = [f"data.paths={tmp_path / 'facts.jsonl'}", "data.split=100,0"]
    overrides += ["tokenizer=wordpiece", "tokenizer.vocab_size=300", "objective.rate=0.25"]
    overrides += ["model.layers=1", "model.width=32", "model.heads=2", "model.dropout=0"]
    # A sample is one sentence with its [SEP], so that a position holds one kind of word.
    overrides += ["train.seq_len=7", "train.global_batch=32", "train.steps=150"]
    overrides += ["optimizer.lr=5e-3", "train.eval_tokens=0", "~callbacks.wandb"]
    folder = run("bert_mlm", overrides)
    treadle("export", folder.path, tmp_path / "export")
    fill = transformers.pipeline("fill-mask", str(tmp_path / "export"))
    for noun, verb in FACTS.items():
        assert fill(f"the {noun} [MASK] . [SEP]")[0]["token_str"] == verb
