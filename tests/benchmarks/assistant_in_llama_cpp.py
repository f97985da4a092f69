"""Whether llama.cpp runs an assistant chain's GGUF as transformers runs its plain export in fp32.

    python tests/benchmarks/assistant_in_llama_cpp.py CHAIN INPUTS TEXT...

INPUTS is the folder that assistant_inputs.py wrote. The documents are drawn from the JSON Lines
files TEXT in equal shares.
"""

import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from assistant_inputs import read

import treadle

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from llama_cpp import serving

DOCUMENTS, TOKENS, MOST_TOKENS = 200, 20, 256


def compare_ids(ask, tokenizer, files):
    texts = []
    for file in files:
        texts += [
            row["text"] for row in random.Random(1).sample(read(file), DOCUMENTS // len(files))
        ]
    expected = tokenizer(texts, add_special_tokens=False).input_ids
    found = [ask("tokenize", content=text)["tokens"] for text in texts]
    same = sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
    print(
        f"{same} of {len(texts)} documents have the same ids ({sum(map(len, expected)):,} tokens)"
    )


def compare_replies(ask, tokenizer, model, questions):
    """llama.cpp applies the chat template that is in the file."""
    same = ended = 0
    for question in questions:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs,
            max_new_tokens=TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        prompt = ask("apply-template", messages=messages)["prompt"]
        answer = ask(
            "completion", prompt=prompt, n_predict=MOST_TOKENS, temperature=0, return_tokens=True
        )
        same += answer["tokens"][:TOKENS] == expected
        ended += answer["stop_type"] == "eos"
        print(f"  {question!r} -> {answer['content'][:200]!r} ({answer['stop_type']})")
        for ours, theirs, [logits] in zip(answer["tokens"], expected, output.logits, strict=False):
            if ours != theirs:
                print(
                    f"    It parts where two logits are {logits[theirs] - logits[ours]:.4f} apart"
                )
                break
    print(f"{same} of {len(questions)} replies have the same first {TOKENS} tokens")
    print(f"{ended} of {len(questions)} end their turn within {MOST_TOKENS} tokens")


def main(chain, inputs, *files):
    questions = []
    for name in ("chip-test.jsonl", "general-test.jsonl"):
        questions += [row["prompt"] for row in read(inputs / name) if len(row["prompt"]) < 300][:5]
    with tempfile.TemporaryDirectory() as home, serving(chain / "ship/model.gguf") as ask:
        treadle.export(chain / "tune", plain := Path(home, "plain"), dtype="fp32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
        model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
        compare_ids(ask, tokenizer, files)
        compare_replies(ask, tokenizer, model, questions)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
