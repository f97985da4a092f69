import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tiny_tokenizers import BERT, GPT2, SAMPLES, SMOLLM2, llama2_like, llama3_like, real
from treadle import Refused
from treadle_plugins.tokenizers import HF


def framing(codec):
    roles = (codec.special.start, codec.special.end)
    return tuple(None if index is None else codec.vocabulary()[index] for index in roles)


@pytest.mark.parametrize(
    ("name", "end"), [(GPT2, "<|endoftext|>"), (SMOLLM2, "<|endoftext|>"), (BERT, "[SEP]")]
)
def test_real_tokenizers_frame_as_in_pretraining(name, end):
    assert framing(real(name)) == (None, end)


def test_llama_frames_as_in_pretraining_unless_told_otherwise(tmp_path):
    assert framing(HF(path=llama2_like(tmp_path / "2")).build(())) == ("<s>", "</s>")
    path = llama3_like(tmp_path / "3")
    assert framing(HF(path=path).build(())) == ("<|begin_of_text|>", "<|end_of_text|>")
    assert framing(HF(path=path, bos=False, eos="<|eot_id|>").build(())) == (None, "<|eot_id|>")
    with pytest.raises(Refused, match=r"tokenizer\.eos.*Did you mean '<\|eot_id\|>'"):
        HF(path=path, eos="<|eot|>").build(())


@pytest.mark.parametrize(("name", "file"), [(GPT2, "vocab.json"), (BERT, "vocab.txt")])
def test_bare_vocabulary_files_give_the_same_ids(tmp_path, name, file):
    real(name).reference.model.save(str(tmp_path))
    codec = HF(path=str(tmp_path / file)).build(())
    assert codec.special == real(name).special
    assert [codec.encode(text) for text in SAMPLES] == [real(name).encode(t) for t in SAMPLES]


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    path = f"{llama3_like(tmp_path)}/tokenizer.json"
    plain = HF(path=path).build(())
    tokenizer = Tokenizer.from_file(path)
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=99)
    tokenizer.save(path)
    codec = HF(path=path).build(())
    assert codec.encode(SAMPLES[0]) == plain.encode(SAMPLES[0])
    assert codec.fingerprint() == plain.fingerprint()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.md", "", "has no tokenizer.json"),
        ("tokenizer.model", "", "neither a SentencePiece model nor a tiktoken file"),
        ("tokenizer.model", "AA== 0\nAQ== 1\n", "is a tiktoken file.*convert_tiktoken_to_fast"),
        ("tokenizer.json", "{", "not valid JSON"),
        ("tokenizer.json", '{"model": {}}', "not a tokenizer"),
        ("tokenizer.json", '{"model": {"vocab": {}, "type": "New"}}', "can't load it"),
        ("vocab.json", '{"a": 0}', "needs its merges.txt"),
        ("vocab.txt", "a\nb\n", "not a tokenizer"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(Refused, match=message):
        HF(path=str(tmp_path)).build(())


def test_added_tokens_that_would_be_renumbered_are_refused(tmp_path):
    path = Path(llama3_like(tmp_path), "tokenizer.json")
    spec = json.loads(path.read_text())
    spec["added_tokens"][-1]["id"] += 5
    path.write_text(json.dumps(spec))
    with pytest.raises(Refused, match="without gaps"):
        HF(path=str(path)).build(())


def test_a_gated_repository_says_how_to_log_in(tmp_path):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    script = "from treadle_plugins.tokenizers import HF; HF(path='some/model').build(())"
    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "PATH": os.environ["PATH"],
        }
        result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
        server.shutdown()
    message = result.stderr.decode().splitlines()[-1]
    assert "HTTP 401" in message and "hf auth login" in message and "tokenizer.path=/" in message
