"""`treadle plugins new`: writes a package from the templates beside this file."""

import importlib.util
import keyword
import re
from pathlib import Path
from string import Template

from treadle.config import registry
from treadle.contracts.component import API_VERSION
from treadle.errors import Refused, did_you_mean

_TEMPLATES = Path(__file__).with_name("templates")
_TAKEN_NAMES = "Benchmarks Text Llama AdamW Run True False None"
"""What the written files use besides the templates' own words, so the class can't be called so."""
_SOURCES = "SOURCES = Path(email.__file__).parent  # Some text that every machine has.\n\n"


def write_package(package: str, kind: str, folder: Path) -> str:
    """Write into a new or empty folder, and return the name of the plugin and of its recipe."""
    if kind not in registry.KINDS:
        raise Refused(
            f"--kind: '{kind}' is no kind of plugin. {did_you_mean(kind, registry.KINDS)}"
        )
    module = _module_for(package, kind)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refused(f"{folder} already exists. Choose another name, or a folder with --dir.")
    templates = {
        "pyproject.toml": _read("pyproject.toml"),
        "README.md": _read("README.md"),
        "tests/test_conformance.py": _read("test_conformance.py"),
        f"src/{module}/__init__.py": '"""A $kind for Treadle."""\n',
        f"src/{module}/py.typed": "",
        f"src/{module}/recipe.py": _read("recipe.py"),
        f"src/{module}/trials.py": _read("trials.py"),
    }
    for file in _TEMPLATES.glob(f"{kind}/*.tmpl"):
        templates[f"src/{module}/{file.stem}"] = file.read_text(encoding="utf-8")
    values = _values(package, module, kind, "".join(templates.values()))
    for path, text in templates.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(Template(text).substitute(values), encoding="utf-8")
    return module


def _module_for(package: str, kind: str) -> str:
    module = package.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", module) or keyword.iskeyword(module):
        raise Refused(
            f"'{package}' can't name a package. Use letters, digits and hyphens, as in my-{kind}."
        )
    for plugin in (*registry.plugins(kind), *registry.plugins("recipe")):
        if plugin.name == module:
            raise Refused(
                f"The package {plugin.package} already has a {plugin.kind} called '{module}'. "
                f"Choose another name, such as my-{package}."
            )
    if (spec := importlib.util.find_spec(module)) and spec.origin:
        raise Refused(
            f"'{module}' is already a Python module. Choose another, such as my-{package}."
        )
    return module


def _values(package: str, module: str, kind: str, texts: str) -> dict[str, object]:
    name = "command" if kind == "command" else module.title().replace("_", "")
    if kind != "command" and re.search(rf"\b{name}\b", f"{texts} {_TAKEN_NAMES}"):
        name = f"My{name}"
    own_import = entry_point = ""
    if kind != "recipe":
        own_import = f"from {module}.{kind} import {name}\n"
        entry_point = f'[project.entry-points."{registry.group_of(kind)}"]\n'
        entry_point += f'{module} = "{module}.{kind}:{name}"\n\n'
    return {
        "package": package,
        "module": module,
        "kind": kind,
        "Name": name,
        "api_version": API_VERSION,
        "entry_point": entry_point,
        "own_import": own_import,
        **_trial_values(kind, name),
        **_recipe_values(kind, module, name, own_import),
    }


def _trial_values(kind: str, name: str) -> dict[str, str]:
    imports = "from treadle.testing import Trial\n\n"
    if kind == "recipe":
        return {"trial": "", "trial_imports": imports}
    if kind == "command":
        return {"trial": f'Trial({name}, arguments=["RUN"]), ', "trial_imports": imports}
    settings = "layers=2, width=32" if kind == "model" else ""
    trial = f"Trial(conf({name})({settings})), "
    return {"trial": trial, "trial_imports": f"from treadle import conf\n{imports}"}


def _recipe_values(kind: str, module: str, name: str, own_import: str) -> dict[str, str]:
    """A recipe of built-ins, with the new plugin in its place."""
    slots = {
        "data": 'conf(Text)(paths=(str(SOURCES),), include=("*.py",))',
        "tokenizer": '"bytes"',
        "model": "conf(Llama)(layers=2, width=64, heads=4)",
        "optimizer": "conf(AdamW)(lr=3e-3)",
    }
    if kind == "callback":
        slots["callbacks"] = f'{{"{module}": conf({name})()}}'
    elif kind == "filter":
        filters = f'filters={{"{module}": conf({name})()}}'
        settings = ("paths=(str(SOURCES),)", 'include=("*.py",)', filters)
        slots["data"] = "conf(Text)(\n" + "".join(f"        {s},\n" for s in settings) + "    )"
    elif kind == "task":
        named = f'named={{"{module}": conf({name})()}}'
        slots["callbacks"] = f'{{"benchmarks": conf(Benchmarks)({named})}}'
    elif kind == "adapter":
        slots["model"] = f"conf(Llama)(layers=2, width=64, heads=4, adapter=conf({name})())"
    elif kind == "stage":
        slots["run"] = f'Run(stages=("prepare", "train", "{module}"))'
    elif kind not in ("recipe", "command"):
        slots["data" if kind == "dataset" else kind] = f"conf({name})()"
    arguments = "".join(f"    {key}={value},\n" for key, value in slots.items())
    homes = {
        "Benchmarks": "callbacks",
        "Text": "datasets",
        "Llama": "models",
        "AdamW": "optimizers",
    }
    imports = [
        f"from treadle_plugins.{home} import {used}\n"
        for used, home in homes.items()
        if f"conf({used})" in arguments
    ]
    if f"conf({name})" in arguments:
        imports.append(f"\n{own_import}")
    reads_sources = "SOURCES" in arguments
    return {
        "recipe_names": "Recipe, Run, Train, conf" if kind == "stage" else "Recipe, Train, conf",
        "recipe_imports": "".join(imports),
        "standard_imports": "import email\nfrom pathlib import Path\n\n" if reads_sources else "",
        "sources": _SOURCES if reads_sources else "",
        "slots": arguments,
        "precision": ', precision="fp32"' if kind == "strategy" else "",
    }


def _read(name: str) -> str:
    return (_TEMPLATES / f"{name}.tmpl").read_text(encoding="utf-8")
