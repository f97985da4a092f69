"""What is wrong with a pretrained model is said by name, before any rank starts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import hf_models as hf
import tiny
from treadle import Config, Job, Refused
from treadle.loop.weights import initial_tensor
from treadle_plugins.models import GPT, HF, Bert, Llama
from treadle_tools.inference.trained import Trained


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for kind in ("llama", "mistral", "qwen2", "gpt2", "bert"):
        hf.save(kind, root / kind)
    return root


@pytest.fixture
def copy(originals, tmp_path):
    def copied(kind, **changes):
        hf.edit_config(shutil.copytree(originals / kind, tmp_path / kind), **changes)
        return tmp_path / kind

    return copied


def job(folder, *overrides):
    plugin = {"gpt2": "gpt", "bert": "bert"}.get(folder.name, "llama")
    swaps = [f"model={plugin}", *(["objective=mlm"] if plugin == "bert" else [])]
    return Job(Config.resolve(tiny.FILE, [*swaps, f"model.pretrained={folder}", *overrides]))


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [
        ("llama", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("llama", {"attention_bias": True}, "attention_bias=true"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, 'rope_scaling.type="dynamic"'),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.factor"),
        ("llama", {"rope_scaling": {**hf.LLAMA3_ROPE, "beta": 2}}, "rope_scaling.beta"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"logit_scale": 3}, "ignore_config=logit_scale"),
        ("llama", {"hidden_size": "32"}, "hidden_size.*whole number"),
        ("llama", {"num_hidden_layers": None}, "leaves out num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"model_type": "gemma"}, "model=hf"),
        ("llama", {"model_type": "bert"}, "model=bert"),
        ("llama", {"max_position_embeddings": 8}, "train.seq_len=8"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen2", {"layer_types": ["sliding_attention"]}, "as long as the 2 layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"attn_pdrop": 0.3}, "model.dropout=0.3"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(copy, kind, changes, said):
    with pytest.raises(Refused, match=said):
        job(copy(kind, **changes)).check()


@pytest.mark.parametrize(
    ("kind", "overrides", "said"),
    [
        ("llama", ["model.layers=3"], "model.layers: 3 contradicts.*have 2"),
        ("llama", ["model.tied=true"], "model.tied"),
        ("llama", ["model.qk_norm=true"], "model.qk_norm"),
        ("llama", ["model.yarn=2"], "already stretches"),
        ("qwen2", ["model.original_positions=8"], "without model.yarn"),
        ("gpt2", ["model.positions=256"], "model.positions"),
        ("gpt2", ["train.seq_len=256"], "train.seq_len=128"),
        ("bert", ["objective=causal"], "encoder"),
        ("llama", ["objective=mlm"], "encoder"),
        ("llama", ["model=hf", "model.width=64"], "model.width"),
        ("llama", ["model=hf", "+model.config.hiden_act=gelu"], "hidden_act"),
        ("bert", ["model=hf", "model.task=causal", "objective=causal"], "encoder"),
    ],
)
def test_settings_that_contradict_the_model(copy, kind, overrides, said):
    with pytest.raises(Refused, match=said):
        job(copy(kind), *overrides).check()


def test_agreeing_and_harmless_settings_pass(copy):
    checked = job(copy("llama", note="mine"), "model.layers=2", "model.ignore_config=note")
    checked.check()
    assert len(checked.plan.network.structure.blocks) == 2


def test_a_config_alone_can_be_checked_but_not_trained(copy):
    folder = copy("llama")
    (folder / "model.safetensors").unlink()
    checked = job(folder)
    checked.check()
    with pytest.raises(Refused, match="but no weights"):
        checked.prepare()
    assert not checked.folder.path.exists()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "include model.layers.1"),
        ({"intermediate_size": 64}, r"gate_proj.weight as \(48, 32\)"),
        ({"tie_word_embeddings": True}, "they differ"),
    ],
)
def test_weights_that_do_not_fit_their_config(copy, changes, said):
    with pytest.raises(Refused, match=said):
        Llama(pretrained=str(copy("llama", **changes))).prepare(hf.CODEC)


def test_a_folder_that_is_used_without_a_run_is_checked_too(copy):
    trained = Trained.pretrained(str(copy("llama", tie_word_embeddings=True)))
    with pytest.raises(Refused, match="they differ"):
        trained.weights()


def test_hf_refuses_missing_weights_and_other_kinds_of_model(copy):
    folder = copy("llama", num_hidden_layers=3)
    with pytest.raises(Refused, match=r"lack model\.layers\.2"):
        HF(pretrained=str(folder)).prepare(hf.CODEC)
    for architecture in ("t5", "encoder-decoder", "vit", "no_such"):
        with pytest.raises(Refused):
            HF(architecture=architecture, layers=1, width=32).build(256, 16)


def test_damaged_and_missing_files(copy, tmp_path):
    def prepare(folder):
        return Llama(pretrained=str(folder)).prepare(hf.CODEC)

    folder = copy("llama")
    weights, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(Refused, match="damaged or incomplete"):
        prepare(folder)
    with pytest.raises(Refused, match="Give the folder"):
        prepare(weights)
    weights.unlink()
    for name, said in (("part.safetensors", "lacks part"), ("../x.safetensors", "beside it")):
        index.write_text(json.dumps({"weight_map": {"a": name}}))
        with pytest.raises(Refused, match=said):
            prepare(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(Refused, match="not valid JSON"):
        prepare(folder)
    with pytest.raises(Refused, match="no folder"):
        prepare(tmp_path / "absent")


def test_the_fingerprint_follows_content_and_not_place(copy, originals):
    folder = copy("gpt2")
    before = GPT(pretrained=str(folder)).prepare(hf.CODEC)
    assert before == GPT(pretrained=str(originals / "gpt2")).prepare(hf.CODEC)
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["transformer.ln_f.bias"][0] += 1
    save_file(tensors, folder / "model.safetensors")
    assert before != GPT(pretrained=str(folder)).prepare(hf.CODEC)


def test_an_encoder_without_its_head_gets_a_new_one(copy):
    folder = copy("bert")
    tensors = load_file(folder / "model.safetensors")
    body = {k.removeprefix("bert."): v.clone() for k, v in tensors.items() if "cls." not in k}
    save_file(body, folder / "model.safetensors")
    model = Bert(pretrained=str(folder))
    read = model.starting_weights(model.build(hf.CODEC.size, 16), hf.CODEC)
    assert read("transform.weight") is None
    assert torch.equal(read("blocks.1.up.bias"), body["encoder.layer.1.intermediate.dense.bias"])


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt", "mixtral", "distilbert"])
def test_hf_from_scratch_sets_every_tensor_from_the_seed(architecture):
    with torch.device("meta"):
        network = HF(architecture=architecture, layers=2, width=32, heads=4).build(200, 16)
    assert len(network.structure.blocks) == 2
    for name, like in network.named_tensors().items():
        first, again, other = (initial_tensor(network, name, like, seed) for seed in (0, 0, 1))
        assert torch.equal(first, again)
        if like.ndim == 2 and like.is_floating_point():
            assert not torch.equal(first, other) and 0.005 < first.std() < 0.05, name
        if name.endswith("inv_freq"):
            assert first[0] == 1 and (first.diff() < 0).all()
