"""Whether tuning works on a real model, in runs that are small enough for one CPU core.

    python tests/benchmarks/chat_tuning.py sft DATA WORK
    python tests/benchmarks/chat_tuning.py dpo DATA WORK

DATA holds eda-questions.csv (Wu et al., EDA Corpus), self-instruct-seeds.jsonl (Wang et al.),
oasst-trees.jsonl (OpenAssistant) and gsm8k-solutions.jsonl.gz (OpenAI). WORK is for the runs.
"""

import csv
import gzip
import json
import random
import re
import resource
import sys
from pathlib import Path

import torch
import transformers

import treadle

MOST_TOKENS = 60
QUIET = ["~callbacks.wandb", "callbacks.checkpoint.keep_best=0", "train.log_every=2"]


def read(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def sft(data, work):
    """Short replies to learn from. No held-out question is trained on, nor any of OpenAssistant."""
    with (data / "eda-questions.csv").open(encoding="utf-8-sig", newline="") as file:
        answers = {row["Prompts"].strip(): row["Answers"].strip() for row in csv.DictReader(file)}
    questions = sorted(question for question in answers if 0 < len(question) <= 100)
    random.Random(0).shuffle(questions)
    held_out = {"chip design": questions[:20]}
    prompts = [tree["prompt"] for tree in read(data / "oasst-trees.jsonl")]
    general = [
        each["text"] for each in prompts if each["lang"] == "en" and len(each["text"]) <= 100
    ]
    held_out["general"] = general[:20]

    rows = [
        {"instruction": question, "output": re.split(r"(?<=\.)\s", answers[question])[0]}
        for question in questions[20:]
    ]
    seeds = read(data / "self-instruct-seeds.jsonl")
    rows += [{"instruction": seed["instruction"], **seed["instances"][0]} for seed in seeds]
    rows = [row for row in rows if len(row["output"]) <= 200 and len("".join(row.values())) <= 350]
    overrides = [f"data.paths={write(work / 'chats.jsonl', rows)}", "data.split=100,0"]
    overrides += ["train.seq_len=256", "train.eval_tokens=0", f"run.dir={work / 'sft'}"]
    run = treadle.train("smollm2_sft", [*overrides, *QUIET])
    print(f"{len(rows)} chats, {run.metrics()[-1]['train/tokens']:,} tokens")

    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "export", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    for name in (run.path / "export", "HuggingFaceTB/SmolLM2-135M"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        stops = torch.tensor(model.generation_config.eos_token_id)
        for topic, asked in held_out.items():
            chats = [[{"role": "user", "content": question}] for question in asked]
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            output = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)
            replies = output[:, inputs["input_ids"].shape[1] :]
            ended = int(torch.isin(replies, stops).any(1).sum())
            print(f"{name}, {topic}: {ended} of {len(asked)} end within {MOST_TOKENS} tokens")
            for question, reply in zip(asked[:3], replies, strict=False):
                print(f"  {question!r} -> {tokenizer.decode(reply, skip_special_tokens=True)!r}")


def dpo(data, work):
    """GSM8K's shortest problems: its own solution is chosen, and a model's wrong one rejected."""
    pairs = [
        {
            "system": "Solve it.",
            "prompt": row["question"],
            "chosen": row["ground_truth"],
            "rejected": row["6b_finetuning"]["solution"],
        }
        for row in read(data / "gsm8k-solutions.jsonl.gz")
        if not row["6b_finetuning"]["is_correct"]
    ]
    pairs = sorted(pairs, key=lambda pair: len(pair["prompt"] + "".join(pair.values())))[:96]
    random.Random(0).shuffle(pairs)
    overrides = [f"data.paths={write(work / 'pairs.jsonl', pairs[:48])}", "train.seq_len=512"]
    overrides += [f"data.validation_paths={write(work / 'held-out.jsonl', pairs[48:])}"]
    overrides += ["train.eval_tokens=0", "run.stages=prepare,train", f"run.dir={work / 'dpo'}"]
    run = treadle.train("smollm2_dpo", [*overrides, *QUIET])
    print(f"48 pairs, {run.metrics()[-1]['train/tokens']:,} tokens")
    print(treadle.evaluate(run))


if __name__ == "__main__":
    {"sft": sft, "dpo": dpo}[sys.argv[1]](*(Path(each).absolute() for each in sys.argv[2:]))
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"{sum(each.ru_utime + each.ru_stime for each in used):.0f} CPU-seconds")
