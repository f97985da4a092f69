"""The files with which docs/continual-pretraining.md trains and measures an assistant.

    python tests/benchmarks/assistant_inputs.py DATA GENERAL_TEXT OUT

DATA holds eda-questions.csv (Wu et al., EDA Corpus), self-instruct-seeds.jsonl (Wang et al.) and
oasst-trees.jsonl (OpenAssistant). GENERAL_TEXT is JSON Lines with a `text` field.

    questions.csv       questions on chip design, to train on
    chats.jsonl         chats of OpenAssistant, to replay
    general.jsonl       a sample of GENERAL_TEXT, to replay
    general-dev.jsonl   chats from other trees, to choose settings by
    general-test.jsonl  chats from the remaining trees, only for the final figures
    chip-test.jsonl     other questions on chip design, likewise
    seeds-test.jsonl    tasks of Self-Instruct, likewise: no step sees anything from this source
"""

import csv
import json
import random
import sys
from pathlib import Path

TEST_QUESTIONS, TEST_SEEDS, GENERAL_DOCUMENTS = 40, 40, 600
DEV_TREES, REPLAYED_TREES = 30, 25


def read(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    print(f"{path.name}: {len(rows)} rows, {path.stat().st_size:,} bytes")


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def split_questions(data, out):
    """Some answers stand under several wordings of a question, and go to one side together."""
    with (data / "eda-questions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["Prompts"].strip(), row["Answers"].strip()) for row in csv.DictReader(file)]
    held = shuffled(sorted({answer for _, answer in rows if answer}))[:TEST_QUESTIONS]
    test = {question: answer for question, answer in rows if answer in held}
    write(out / "chip-test.jsonl", [{"prompt": q, "reply": a} for q, a in test.items()])
    with (out / "questions.csv").open("w", encoding="utf-8", newline="") as file:
        kept = [row for row in rows if row[0] and row[0] not in test]
        csv.writer(file).writerows([("Prompts", "Answers"), *kept])
    print(f"questions.csv: {len(kept)} rows")


def split_general_chats(data, out):
    """A tree's question with its best-ranked reply. For replay, with each that isn't synthetic."""
    trees = []
    for prompt in (tree["prompt"] for tree in read(data / "oasst-trees.jsonl")):
        replies = [each for each in prompt["replies"] if not each["synthetic"]]
        replies.sort(key=lambda each: each.get("rank") or 0)
        if replies:
            trees.append([{"prompt": prompt["text"], "reply": each["text"]} for each in replies])
    trees, end = shuffled(trees), DEV_TREES + REPLAYED_TREES
    write(out / "general-dev.jsonl", [chats[0] for chats in trees[:DEV_TREES]])
    write(out / "chats.jsonl", [chat for chats in trees[DEV_TREES:end] for chat in chats])
    write(out / "general-test.jsonl", [chats[0] for chats in trees[end:]])


def main(data, general_text, out):
    out.mkdir(parents=True, exist_ok=True)
    split_questions(data, out)
    split_general_chats(data, out)
    seeds = shuffled(read(data / "self-instruct-seeds.jsonl"))[:TEST_SEEDS]
    rows = [{"instruction": seed["instruction"], **seed["instances"][0]} for seed in seeds]
    write(out / "seeds-test.jsonl", rows)
    write(out / "general.jsonl", shuffled(read(general_text))[:GENERAL_DOCUMENTS])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
