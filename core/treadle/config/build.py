"""Validates a tree against its components' signatures, and constructs them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from treadle import tools
from treadle.config.schema import CONTRACTS, REQUIRED, Type, signature_of
from treadle.config.tree import PLUGIN, TARGET, Node, plain, plugin_in, settings_in, target_of, walk
from treadle.contracts.callback import Callback
from treadle.contracts.component import API_VERSION, Component
from treadle.errors import Refused, did_you_mean


def build(value: Any, expected: Type, key: str) -> tuple[Any, Any]:
    """The object that `value` describes, and `value` in its canonical form, with all defaults."""
    try:
        target = target_of(value, expected)
    except Refused as error:
        raise Refused(f"{key}: {error}") from None
    if target is not None:
        return _build_node(value, target, expected, key)
    if isinstance(value, dict) and (expected.value or _holds_nodes(value)):
        inner = expected.value or Type()
        entries = {name: build(child, inner, f"{key}.{name}") for name, child in value.items()}
        made = {name: pair[0] for name, pair in entries.items()}
        return expected.validate(made, key), {name: pair[1] for name, pair in entries.items()}
    if isinstance(value, list) and any(isinstance(child, dict | list) for child in value):
        items = [build(c, expected.item or Type(), f"{key}.{i}") for i, c in enumerate(value)]
        return expected.validate([pair[0] for pair in items], key), [pair[1] for pair in items]
    valid = expected.validate(value, key)
    try:
        return valid, plain(valid, expected, None, key)
    except Refused:
        return valid, value


def _holds_nodes(value: Any) -> bool:
    return any(isinstance(child, dict) and TARGET in child for child in walk(value))


def _build_node(
    node: Node, target: Callable[..., Any], expected: Type, key: str
) -> tuple[Any, Node]:
    signature, given = signature_of(target), settings_in(node)
    canonical: Node = {TARGET: node[TARGET]} if TARGET in node else {}
    owner = target.__name__
    if PLUGIN in node:
        plugin = plugin_in(node, expected)
        canonical[PLUGIN] = plugin.qualified_name
        owner = f"'{plugin.name}' of the package {plugin.package} {plugin.version}"
    _check_class(target, f"{key}: {owner}")

    args: Any = ()
    if "_args_" in given:
        args, canonical["_args_"] = build(given.pop("_args_"), Type(), key)
    if partial := given.pop("_partial_", False):
        canonical["_partial_"] = True
    for name in given:
        if not signature.accepts(name):
            raise tools.suggestions.unknown_setting(f"{key}.{name}", target, node)

    settings = {}
    for name in [*signature.settings, *given][len(args) :]:
        setting_type, setting_key = signature.type_of(name), f"{key}.{name}"
        if name in canonical:
            continue
        if name in given:
            settings[name], canonical[name] = build(given[name], setting_type, setting_key)
        elif signature.settings[name].default is not REQUIRED:
            canonical |= default_entry(target, name, setting_key)
        elif not partial:
            raise Refused(f"{setting_key} is required ({setting_type}). Add {setting_key}=VALUE.")
    try:
        made = functools.partial(target, *args, **settings)
        made = made if partial or expected.is_deferred else made()
    except (Refused, ValueError, TypeError) as error:
        raise Refused(f"{key}: {owner}: {error}") from None
    if expected.kind and not isinstance(made, contract := CONTRACTS[expected.kind]):
        raise Refused(
            f"{key}: {owner} does not make a treadle.{contract.__name__}. "
            f"`treadle plugins new NAME --kind {expected.kind}` writes one to start from."
        )
    return made, canonical


def default_entry(target: Callable[..., Any], name: str, key: str) -> Node:
    """`{name: its default}` in canonical form, or nothing if a config can't hold the default."""
    setting = signature_of(target).settings.get(name)
    if setting is None or setting.default is REQUIRED:
        return {}
    try:
        return {name: build(plain(setting.default, setting.type, None, key), setting.type, key)[1]}
    except Refused:
        return {}


def _check_class(target: Callable[..., Any], label: str) -> None:
    if not (isinstance(target, type) and issubclass(target, Component)):
        return
    if not isinstance(target.api_version, int):
        raise Refused(f"{label}: api_version must be a whole number, not {target.api_version!r}.")
    if target.api_version > API_VERSION:
        raise Refused(
            f"{label} is written for version {target.api_version} of the plugin API, and this "
            f"Treadle has version {API_VERSION}. Upgrade Treadle."
        )
    if issubclass(target, Callback):
        hooks = [name for name in vars(Callback) if name.startswith("on_")]
        for name in dir(target):
            if name.startswith("on_") and name not in hooks and callable(getattr(target, name)):
                raise Refused(
                    f"{label} has '{name}', which is no hook. {did_you_mean(name, hooks)}"
                )
        saves, loads = (
            getattr(target, name) is not getattr(Callback, name)
            for name in ("state_dict", "load_state_dict")
        )
        if saves and not loads:
            raise Refused(f"{label} has 'state_dict' but no 'load_state_dict' to restore it.")
        for hook in hooks:
            names = list(inspect.signature(getattr(Callback, hook)).parameters)
            try:
                inspect.signature(getattr(target, hook)).bind(*names)
            except TypeError:
                raise Refused(f"{label}: '{hook}' must take ({', '.join(names)}).") from None
