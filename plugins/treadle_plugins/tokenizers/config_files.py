"""The files beside a tokenizer's vocabulary: its class and options, added tokens and templates."""

from pathlib import Path
from typing import Any

from treadle import Refused
from treadle_plugins.tokenizers.byte_level import added_token
from treadle_plugins.tokenizers.definition import FLAGS, Definition, read_object, read_text

CONFIG_FILES = (
    "config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "additional_chat_templates/*.jinja",
)  # fmt: skip

# In the order in which transformers gives ids to those that the vocabulary lacks.
_USUAL_NAMES = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos_token": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>"),
    "unk_token": ("[UNK]", "<unk>"),
    "sep_token": ("[SEP]", "<|sep|>"),
    "pad_token": ("[PAD]", "<pad>", "<|pad|>"),
    "cls_token": ("[CLS]", "<|cls|>"),
    "mask_token": ("[MASK]", "<mask>", "<|mask|>"),
}
# The rest of a config tells a model's own class how to rebuild what tokenizer.json already says.
_KEPT_SETTINGS = (
    "additional_special_tokens", "chat_template", "clean_up_tokenization_spaces",
    "extra_special_tokens", "model_input_names", "model_max_length", "padding_side",
    "truncation_side", *_USUAL_NAMES,
)  # fmt: skip
# What transformers takes for a config that names no class.
_CLASS_OF_MODEL = {
    "bert": "BertTokenizer", "distilbert": "BertTokenizer", "gpt2": "GPT2Tokenizer",
    "roberta": "RobertaTokenizer", "bart": "RobertaTokenizer", "electra": "BertTokenizer",
}  # fmt: skip
_PAD_ON_THE_LEFT = (
    "CodeLlamaTokenizer", "CohereTokenizer", "GemmaTokenizer", "LlamaTokenizer", "XLNetTokenizer",
)  # fmt: skip


def read_config(folder: Path) -> dict[str, Any]:
    """All the settings as one `tokenizer_config.json`, with the model's `model_type`."""

    def read(name: str) -> dict[str, Any]:
        content = read_object(folder / name) if (folder / name).is_file() else {}
        return {key: value for key, value in content.items() if value is not None}

    model, own = read("config.json"), read("tokenizer_config.json")
    config: dict[str, Any] = {
        key: model[key] for key in ("model_type", "tokenizer_class") if key in model
    }
    if "added_tokens_decoder" in own:  # It replaced the two older files.
        config |= read("special_tokens_map.json") | own
    else:
        config |= own | read("special_tokens_map.json")
    usual = _CLASS_OF_MODEL.get(config.get("model_type", ""))
    if name := config.pop("tokenizer_class", None) or usual:
        config["tokenizer_class"] = name.removesuffix("Fast")
    for role in _USUAL_NAMES:
        if role in config:
            config[role] = _content(config[role])
    _gather_special_tokens(config)
    if "added_tokens_decoder" not in own and (file := folder / "added_tokens.json").is_file():
        config["added_tokens"] = _added_tokens(file)
    return config | _templates(folder)


def _added_tokens(file: Path) -> dict[str, int]:
    ids = read_object(file)
    for token, index in ids.items():
        if not str(index).isdecimal():
            raise Refused(f"tokenizer: in {file}, the id of {token!r} is {index!r}, not a number.")
    return {token: int(index) for token, index in ids.items()}


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _gather_special_tokens(config: dict[str, Any]) -> None:
    """Spell those without a standard role as both transformers 4 and 5 read them."""
    listed, named = config.pop("additional_special_tokens", []), {}
    extra = config.pop("extra_special_tokens", {})
    if isinstance(extra, list):
        listed = [*listed, *extra]
    else:
        named = extra
    if listed:
        config["additional_special_tokens"] = list(dict.fromkeys(map(_content, listed)))
    if named := config.get("model_specific_special_tokens", {}) | named:
        config["extra_special_tokens"] = {role: _content(token) for role, token in named.items()}


def _templates(folder: Path) -> dict[str, Any]:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files = {"default": default, **files}
    if list(files) == ["default"]:
        return {"chat_template": read_text(default)}
    named = [{"name": name, "template": read_text(path)} for name, path in files.items()]
    return {"chat_template": named} if named else {}


def configured(spec: dict[str, Any], config: dict[str, Any], key: str) -> Definition:
    """`spec`, with the tokens that transformers takes from the config or from a class's defaults.

    Its config is all of `config`. See `kept_settings`.
    """
    bare = Definition(spec)
    added = {token["content"]: token for token in bare.added}
    unhashed = []
    for token in _listed_tokens(config):
        name = token["content"]
        if bare.ids.get(name, token["id"]) != token["id"]:
            raise Refused(
                f"{key}: the vocabulary gives {name!r} the id {bare.ids[name]}, but "
                f"tokenizer_config.json or added_tokens.json gives it {token['id']}. Correct that."
            )
        if name not in added:
            added[name] = token
            if token["special"]:
                unhashed.append(name)
        elif "added_tokens_decoder" in config and not added[name]["special"]:
            added[name] = token

    roles = _roles(config, added, bare.ids)
    absent = [name for name in roles.values() if name not in added and name not in bare.ids]
    if {roles.get("pad_token"), roles.get("unk_token")}.issuperset(absent):
        # Training has no use for an id that only pads.
        roles = {role: name for role, name in roles.items() if name not in absent}
    else:
        size = max([*bare.ids.values(), *(token["id"] for token in added.values())]) + 1
        for index, name in enumerate(dict.fromkeys(absent), size):
            added[name] = added_token(name, index)
    for name in roles.values():
        # Padding with an ordinary token such as "!" mustn't take that token out of the text.
        if name in added:
            added[name] = {**added[name], "special": True}
        elif name.startswith(("<", "[")):
            added[name] = added_token(name, bare.ids[name])
    spec = {**spec, "added_tokens": sorted(added.values(), key=lambda token: token["id"])}
    others = {name: value for name, value in config.items() if name not in _USUAL_NAMES}
    return Definition(spec, others | roles, unhashed=tuple(unhashed))


def _listed_tokens(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The added tokens of the config, as a `tokenizer.json` would list them."""
    tokens = []
    for index, given in config.get("added_tokens_decoder", {}).items():
        special = given.get("special", False)
        flags = {"normalized": not special} | {flag: given[flag] for flag in FLAGS if flag in given}
        tokens.append(added_token(given["content"], int(index), special=special) | flags)
    special_names = {*map(config.get, _USUAL_NAMES), *config.get("additional_special_tokens", ())}
    for name, index in config.get("added_tokens", {}).items():
        special = name in special_names
        tokens.append(added_token(name, index, special=special) | {"normalized": not special})
    return tokens


def _roles(config: dict[str, Any], added: dict[str, Any], ids: dict[str, int]) -> dict[str, str]:
    """The token of each role: the config's, or else the one that usually has it."""
    special = {name for name, token in added.items() if token["special"]}
    is_complete = not config.get("added_tokens") and bool(special)
    candidates = special if is_complete else {*special, *ids}
    roles = {}
    for role, usual in _USUAL_NAMES.items():
        if name := config.get(role) or next((name for name in usual if name in candidates), None):
            roles[role] = name
    if roles.get("mask_token") == "<mask>" and roles.get("bos_token") == "<s>":  # RoBERTa's way.
        roles = {"cls_token": "<s>", "sep_token": "</s>", **roles}
    is_gpt = config.get("tokenizer_class") in ("GPT2Tokenizer", "GPTNeoXTokenizer")
    if is_gpt and roles.get("eos_token") == "<|endoftext|>":
        roles = {"bos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", **roles}
    return roles


def kept_settings(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers' generic class needs, besides `tokenizer.json`, to act as the source's."""
    kept = {name: value for name, value in config.items() if name in _KEPT_SETTINGS}
    if config.get("tokenizer_class") in _PAD_ON_THE_LEFT:
        kept.setdefault("padding_side", "left")
    return kept
