"""Whether `spikes` leaves the built-in recipes' healthy runs alone, at sizes for a CPU.

    python tests/benchmarks/healthy_runs.py TEXT CHATS PAIRS [RECIPE...]

Recipes that train from scratch get a small model and small batches, whose loss is noisier than at
full size. The SmolLM2 ones stand for the Llama 3.1 8B recipes, from which they are made.
"""

import sys
import tempfile

import treadle

SMALL = ["model.layers=2", "model.width=128", "model.heads=4", "train.steps=400"]
SMALL += ["train.seq_len=128", "train.global_batch=8", "schedule.warmup=10%"]
CAUSAL = [*SMALL, "tokenizer=bpe", "tokenizer.vocab_size=4096"]
LLAMA = [*CAUSAL, "train.tokens=null", "model.kv_heads=2"]
RUNS = {
    "gpt3_126m": ("text", CAUSAL),
    "gpt3_126m_muon": ("text", [*CAUSAL, "train.epochs=null"]),
    "bert_mlm": ("text", SMALL),
    "llama_1b": ("text", [*LLAMA, "model.ffn=512"]),
    "moe_2b": ("text", [*LLAMA, "model.experts=16", "model.active=2", "model.expert_ffn=128"]),
    "smollm2_dapt": ("text", []),
    "smollm2_sft": ("chats", ["train.epochs=null", "train.steps=80"]),
    "smollm2_lora": ("chats", ["train.epochs=null", "train.steps=40"]),
    "smollm2_dpo": ("pairs", ["train.epochs=null", "train.steps=60", "train.seq_len=512"]),
}
WATCHED = ["+callbacks.spikes=spikes", "callbacks.spikes.rollbacks=0", "train.log_every=1"]
WATCHED += ["train.eval_tokens=0", "run.stages=prepare,train", "~callbacks.wandb"]
WATCHED += ["callbacks.checkpoint.keep_best=0"]


def main(text, chats, pairs, *names):
    files = {"text": text, "chats": chats, "pairs": pairs}
    for name in names or RUNS:
        kind, overrides = RUNS[name]
        with tempfile.TemporaryDirectory() as folder:
            settings = [*overrides, *WATCHED, f"data.paths={files[kind]}", f"run.dir={folder}"]
            try:
                last = treadle.train(name, settings).metrics()[-1]
                print(f"{name}: no spike in {last['step']} steps", flush=True)
            except treadle.Failed as error:
                print(f"{name}: {error}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
