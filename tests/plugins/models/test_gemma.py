"""Gemma 2 and 3 against transformers, on sequences far longer than their windows."""

import peft
import pytest
import torch
import transformers
from torch.nn import functional

import hf_models as hf
import tiny
import treadle
from treadle import Refused
from treadle.nn import Batch, Head, Root
from treadle.testing import run
from treadle_plugins.models import HF, Gemma
from treadle_plugins.objectives import Causal
from treadle_plugins.objectives.divergence import divergence
from treadle_tools.inference.generation import Sampling, TextGenerator
from treadle_tools.inference.trained import Trained

IDS = torch.randint(256, (2, 100), generator=torch.Generator().manual_seed(0))
_SIZES = {
    "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 16, "intermediate_size": 48, "sliding_window": 9, "query_pre_attn_scalar": 12,
    "pad_token_id": None,
}  # fmt: skip
_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
KINDS = {
    # These caps are low enough to bend most scores and logits.
    "gemma2": {**_SIZES, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_SIZES, "sliding_window_pattern": 2, "rope_parameters": _ROPES},
}


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("gemma")
    with pytest.MonkeyPatch.context() as patch:
        for kind, settings in KINDS.items():
            patch.setitem(hf.FAMILIES, kind, settings)
            hf.save(kind, root / kind)
    text = reloaded(root / "gemma3_text")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision | {"num_attention_heads": 1}
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(root / "gemma3")
    hf.CODEC.save(root / "gemma3")
    return root


@torch.no_grad()
def assert_same_logits(network, theirs):
    root = Root(network, Causal(), hf.CODEC.size)
    ours, expected = root(Batch.of_tokens(IDS), Head.logits)[0], theirs(IDS).logits
    print(f"largest difference in logits: {(ours - expected).abs().max():.1e}")
    assert expected.std() > 0.3
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_parity_in_and_out(kind, folders, tmp_path):
    model, theirs = Gemma(pretrained=str(folders / kind)), reloaded(folders / kind)
    network = hf.load(model)
    assert_same_logits(network, theirs)
    out = hf.export(model, network, hf.CODEC, tmp_path / "out")
    torch.testing.assert_close(
        hf.stored_tensors(out), hf.stored_tensors(folders / kind), rtol=0, atol=0
    )
    assert torch.equal(reloaded(out)(IDS).logits, theirs(IDS).logits)


def test_parity_of_gemma_2_through_hf(folders, tmp_path):
    model, theirs = HF(pretrained=str(folders / "gemma2")), reloaded(folders / "gemma2")
    network = hf.load(model)
    assert_same_logits(network, theirs)
    out = hf.export(model, network, hf.CODEC, tmp_path / "out")
    assert torch.equal(reloaded(out)(IDS).logits, theirs(IDS).logits)


def test_parity_of_the_text_model_beside_a_vision_encoder(folders, tmp_path):
    model = Trained.pretrained(str(folders / "gemma3")).plan.model
    network = hf.load(model)
    assert_same_logits(network, reloaded(folders / "gemma3"))
    out = hf.export(model, network, hf.CODEC, tmp_path / "out")
    torch.testing.assert_close(
        hf.stored_tensors(out), hf.stored_tensors(folders / "gemma3_text"), rtol=0, atol=0
    )
    assert_same_logits(network, reloaded(out))
    with pytest.raises(Refused, match="model=gemma"):
        HF(pretrained=str(folders / "gemma3")).build(256, 16)


def test_gemma_3_as_its_published_configs_spell_it(folders, tmp_path):
    theirs = reloaded(folders / "gemma3_text")
    theirs.save_pretrained(tmp_path)
    hf.CODEC.save(tmp_path)
    hf.edit_config(
        tmp_path, rope_parameters=None, layer_types=None, sliding_window_pattern=2,
        rope_theta=5000, rope_local_base_freq=50, cache_implementation="hybrid",
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )  # fmt: skip
    assert_same_logits(hf.load(Gemma(pretrained=str(tmp_path))), theirs)


@pytest.mark.parametrize("version", [2, 3])
def test_a_model_from_scratch_is_exported(version, tmp_path):
    sizes = {"layers": 6, "width": 32, "heads": 4, "window": 9}
    model = Gemma(version=version, yarn=4.0, original_positions=32, **sizes)
    network = model.build(hf.CODEC.size, 100).eval()
    network.tie()
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.25)
    assert_same_logits(network, reloaded(hf.export(model, network, hf.CODEC, tmp_path / "out")))


def test_the_capped_loss_and_its_gradients(folders):
    network = hf.load(Gemma(pretrained=str(folders / "gemma2")))
    batch = Batch.of_tokens(IDS[:, :-1]).replace(targets=IDS[:, 1:], weights=torch.ones(2, 99))
    loss = Root(network, Causal(), hf.CODEC.size)(batch)[0]
    theirs = reloaded(folders / "gemma2")
    expected = theirs(IDS, labels=IDS).loss * 198
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    for name, link in Gemma._names.links(network).items():
        for part, ours in link.split(network.get_parameter(name).grad).items():
            gradient = theirs.get_parameter(part).grad
            assert (ours[: len(gradient)] - gradient).norm() <= 1e-4 * gradient.norm(), part


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_log_probs_and_the_divergence_honour_the_caps(device):
    torch.manual_seed(0)
    hidden, taught, weight, other = (
        torch.randn(rows, 8, device=device) for rows in (50, 50, 128, 128)
    )
    leaves = (hidden.requires_grad_(), weight.requires_grad_())
    student = Head(weight=weight, vocab_size=100, cap=2.0, kernels=device == "cuda")
    teacher = Head(weight=other, vocab_size=100, cap=3.0)
    z, y = 2 * torch.tanh(hidden @ weight[:100].T / 2), 3 * torch.tanh(taught @ other[:100].T / 3)
    targets, weights = torch.arange(50, device=device), torch.ones(50, device=device)
    soft = functional.kl_div((z / 2).log_softmax(1), (y / 2).softmax(1), reduction="sum") * 4
    for ours, expected in (
        (student.log_probs(hidden, targets).sum(), z.log_softmax(1).diagonal().sum()),
        (divergence(student, hidden, teacher, taught, weights, 2.0), soft),
    ):
        torch.testing.assert_close(ours, expected)
        torch.testing.assert_close(
            torch.autograd.grad(ours, leaves),
            torch.autograd.grad(expected, leaves, retain_graph=True),
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_generates_with_the_cache_as_transformers_does(kind, folders):
    trained = Trained.pretrained(str(folders / kind))
    assert isinstance(trained.plan.model, Gemma)
    sampling = Sampling(max_tokens=15, temperature=0, repetition_penalty=1.5)
    ours = list(TextGenerator(trained, 0).tokens(IDS[0, :5].tolist(), sampling))
    theirs = reloaded(folders / kind).generate(
        IDS[:1, :5], max_new_tokens=15, do_sample=False, repetition_penalty=1.5
    )
    assert ours == theirs[0, 5:].tolist()


def start_from(folder):
    return ["model=gemma", f"model.pretrained={folder}", "train.steps=3"]


@pytest.mark.parametrize(("kind", "degree"), [("gemma2", "tp"), ("gemma3_text", "cp")])
def test_a_divided_run_matches_one_process(kind, degree, folders):
    settings = [*start_from(folders / kind), "+callbacks.samples=samples"]
    settings += ["callbacks.samples.max_tokens=12", "callbacks.samples.temperature=0"]
    expected = run(tiny.FILE, settings)
    layout = ["launcher.devices=2", "strategy=fsdp2", f"strategy.{degree}=2", "run.name=divided"]
    got = run(tiny.FILE, [*settings, *layout])
    # These weights are large, so rounding alone moves the later gradients by about 1e-5.
    for name, within in (("train/loss", 1e-5), ("train/grad_norm", 1e-4)):
        assert len(tiny.series(got, name)) == 3
        assert tiny.series(got, name) == pytest.approx(tiny.series(expected, name), rel=within)
    assert got.texts() == expected.texts()


@pytest.mark.parametrize("kind", ["gemma2", "gemma3"])
def test_a_lora_gives_peft_the_merged_model(kind, folders, tmp_path):
    folder = run(tiny.FILE, [*start_from(folders / kind), "model.adapter=lora"])
    treadle.export(folder.path, tmp_path / "merged")
    treadle.export(folder.path, tmp_path / "adapter", format="peft")
    base = reloaded(folders / kind)
    before = base(IDS).logits
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert (adapted(IDS).logits - before).abs().max() > 0.01
    assert_same_logits(hf.load(Gemma(pretrained=str(tmp_path / "merged"))), adapted)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_windows_and_caps_match_eager_ones(kind, folders):
    settings = [*start_from(folders / kind), "train.seq_len=256"]
    eager, compiled = (
        tiny.series(
            run(tiny.FILE, [*settings, f"train.compile={on}", f"run.name={name}"]), "train/loss"
        )
        for on, name in (("false", "eager"), ("true", "compiled"))
    )
    assert compiled == pytest.approx(eager, rel=1e-2)


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"version": 3}, "model.version: 3 contradicts"), ({"qk_norm": True}, "model.qk_norm")],
)
def test_settings_that_contradict_the_weights(settings, said, folders):
    with pytest.raises(Refused, match=said):
        Gemma(pretrained=str(folders / "gemma2"), **settings).build(256, 16)
