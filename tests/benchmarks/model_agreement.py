"""Takes causal architectures through `model=hf`, and compares each with transformers.

python tests/benchmarks/model_agreement.py FOLDER_WITH_TRANSFORMERS_4 [MODEL_TYPE...]

Each is tiny, with large weights and an unusual RoPE base, and is stored in fp32 and in bf16. A real
run gives the first validation loss. Its export must give the source's logits in transformers 5 and
4, the ids of training, and a working `generate`. Make the folder with

pip install --no-deps --target FOLDER 'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers==0.22.*'
"""  # noqa: E501

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers

TEXT = 'The "clock" tree is built after placement, in 2024.'
SIZES = {
    "num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 12, "intermediate_size": 64, "max_position_embeddings": 128, "sliding_window": 16,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 4,
    "num_local_experts": 4, "num_experts_per_tok": 2, "ffn_dim": 64, "word_embed_proj_dim": 48,
    "rotary_dim": 8,
}  # fmt: skip
# The `kernels` package, if it is installed, needs a newer hub client than transformers 4 allows.
WITHOUT_KERNELS = (
    "import runpy, sys; sys.modules['kernels'] = None; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {"rope_parameters": YARN}, "mistral": {}, "mixtral": {}, "qwen2": {}, "qwen3": {},
    "qwen2_moe": {}, "qwen3_moe": {}, "gemma": {}, "gemma2": {}, "gemma3_text": MIXED, "phi": {},
    "phi3": {}, "olmo": {}, "olmo2": {}, "olmo3": MIXED, "olmoe": {},
    "granite": {"logits_scaling": 4.0},
    "cohere": {}, "stablelm": {"partial_rotary_factor": 0.5}, "starcoder2": {}, "smollm3": {},
    "glm4": {}, "nemotron": {}, "gpt2": {}, "gptj": {}, "gpt_bigcode": {}, "opt": {}, "bloom": {},
    "gpt_neox": {"rotary_pct": 0.5}, "falcon": {}, "mpt": {}, "xglm": {}, "mamba": {},
}  # fmt: skip


def save_source(kind, dtype, folder, codec):
    defaults = transformers.AutoConfig.for_model(kind)
    known = {*vars(defaults), *defaults.attribute_map}
    sizes = {key: value for key, value in SIZES.items() if key in known}
    ids = {"bos_token_id": None, "eos_token_id": codec.special.end, "pad_token_id": None}
    own = json.loads(json.dumps(ARCHITECTURES[kind]))
    config = transformers.AutoConfig.for_model(kind, vocab_size=codec.size, **sizes, **ids, **own)
    if rope := getattr(config, "rope_parameters", None):
        for each in [rope] if "rope_theta" in rope else rope.values():
            each["rope_theta"] = 77.0
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(parameter.ndim == 1 and name.endswith("weight")), 0.25)
    model.to(dtype).save_pretrained(folder)
    codec.save(folder)


@torch.no_grad()
def logits_of(folder, ids):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_capped = getattr(config, "attn_logit_softcapping", None)  # Only `eager` applies the cap.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager" if is_capped else None
    )
    return model, model(torch.tensor([ids])).logits[0]


def train_and_export(source, root):
    """The first validation loss. The rank is forked, so as not to import everything again."""
    from treadle import Config, Job, Recipe, Train, stage
    from treadle_tools.inference.exporting import export
    from treadle_tools.inference.trained import Trained

    recipe = Recipe(
        callbacks={"wandb": None, "progress": None},
        train=Train(steps=1, seq_len=64, global_batch=1),
    )
    overrides = [
        "model=hf", f"model.pretrained={source}", f"data.paths={root / 'train.jsonl'}",
        f"data.validation_paths={root / 'held.jsonl'}", f"run.dir={source}-run",
        f"run.cache={root / 'cache'}", "optimizer.lr=1e-5",
    ]  # fmt: skip
    job = Job(Config.resolve(recipe, overrides))
    job.prepare()
    job.record()

    def rank():
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
        os.environ.update(alone, TREADLE_RENDEZVOUS=f"{source}-store", GLOO_SOCKET_IFNAME="lo")
        os._exit(stage.main(["train", str(job.folder.path)]))

    (process := multiprocessing.get_context("fork").Process(target=rank)).start()
    process.join()
    assert process.exitcode == 0, [error.text for error in job.rank_errors()]
    export(Trained.open(job.folder, "start"), Path(f"{source}-export"))
    return next(row["val/loss"] for row in job.folder.metrics() if "val/loss" in row)


def check_exports(root):
    """With whichever transformers is imported. Returns how many differ."""
    counts, largest = Counter(), 0.0
    for file in sorted(root.glob("*.pt")):
        ids, expected = torch.load(file)
        folder = root / f"{file.stem}-export"
        if file.stem.rpartition("-")[0] not in transformers.CONFIG_MAPPING:
            counts["without a class"] += 1
            continue
        try:
            model, logits = logits_of(folder, ids)
            inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
            model.generate(**inputs, max_new_tokens=2)
            assert inputs.input_ids[0].tolist() == ids[:-1], "the ids differ"
            gap = (logits - expected).abs().max().item()
            assert gap < 1e-4, f"logits differ by {gap}"
            largest = max(largest, gap)
            counts["equal"] += 1
        except Exception as error:
            print(f"  {file.stem}: {error!r:.300}")
            counts["DIFFERENT"] += 1
    print(f"Exports in {transformers.__version__}: {dict(counts)}, within {largest:.1e}.")
    return counts["DIFFERENT"]


def main(root, old_transformers, kinds):
    import treadle_tools.conformance.preload  # noqa: F401  (what each rank would import)
    from treadle import Refused
    from treadle_plugins.tokenizers import Bytes

    codec, counts, largest = Bytes().build(()), Counter(), 0.0
    ids = [*codec.encode(TEXT), codec.special.end]
    (root / "train.jsonl").write_text(json.dumps({"text": TEXT * 3}))
    (root / "held.jsonl").write_text(json.dumps({"text": TEXT}))
    for kind in kinds:
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            source = root / f"{kind}-{name}"
            try:
                save_source(kind, dtype, source, codec)
                _, logits = logits_of(source, ids)
                loss = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).item()
                gap = abs(train_and_export(source, root) - loss)
                assert gap < 1e-4, gap
                torch.save((ids, logits), f"{source}.pt")
                verdict, detail, largest = "equal", f"{gap:.1e}", max(largest, gap)
            except Refused as error:
                verdict, detail = "refused", str(error)
            except Exception as error:
                verdict, detail = "DIFFERENT", f"{error!r:.900}"
            counts[verdict] += 1
            print(f"{source.name}: {verdict} {detail}", flush=True)
    print(f"First losses: {dict(counts)}, within {largest:.1e}.")
    wrong = counts["DIFFERENT"] + check_exports(root)
    command = [sys.executable, "-c", WITHOUT_KERNELS, __file__, "--exports", str(root)]
    return (
        subprocess.run(command, env=os.environ | {"PYTHONPATH": old_transformers}).returncode
        or wrong
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.argv[1] == "--exports":
        sys.exit(check_exports(Path(sys.argv[2])))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), sys.argv[1], sys.argv[2:] or list(ARCHITECTURES)))
