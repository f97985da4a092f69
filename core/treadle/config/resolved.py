"""A resolved config: made from a recipe and overrides, or read back from a run folder."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from treadle.config import identity, registry, secrets, sources
from treadle.config import overrides as grammar
from treadle.config.build import build
from treadle.config.overrides import Overrides
from treadle.config.recipe import ChainOfRuns, Recipe, to_tree
from treadle.config.settings import DEFAULT_STEPS, LENGTH_KEYS, Run, Train
from treadle.config.sources import Source
from treadle.config.tree import SLOTS, TARGET, Node, is_node, walk
from treadle.errors import Refused, did_you_mean
from treadle.redaction import is_url

FORMAT = 1

RecipeLike: TypeAlias = Recipe | ChainOfRuns | str | os.PathLike[str]


@dataclass(frozen=True)
class Config:
    """Every setting of a run, defaults included, as plain values in `tree`.

    Passwords and signatures are not in it: only `build` puts them back.
    """

    tree: Node
    source: Source
    sources_in: Path | None = None
    """The folder that holds `source.files`."""

    @classmethod
    def resolve(cls, recipe: RecipeLike, overrides: Overrides = ()) -> Config:
        """Load and validate a recipe, a recipe file or a registered recipe. This writes nothing."""
        return cls.of(load_recipe(recipe), grammar.as_lines(overrides))

    @classmethod
    def of(cls, found: tuple[Recipe, str, Path | None, bool], overrides: list[str]) -> Config:
        loaded, name, file, installed = found
        tree = to_tree(loaded, overrides, Path.cwd())
        own_file = file if file and not installed else None
        modules = {
            _module_of(node[TARGET]) for node in walk(tree) if is_node(node) and TARGET in node
        }
        source = Source(
            name=name,
            file=str(file) if file else None,
            files=sources.files_beside(own_file) if own_file else [file.name] if file else [],
            import_paths=sources.import_roots(modules),
            overrides=list(overrides),
            portable_paths=identity.portable_paths(
                tree, own_file.parent if own_file else Path.cwd()
            ),
        )
        return cls._settle(tree, source, file.parent if file else None)

    @classmethod
    def read(cls, folder: Path) -> Config:
        """The config of a run folder. This executes nothing; `build` may run the recipe's copy."""
        file = folder / "config.yaml"
        try:
            stored = yaml.safe_load(file.read_text(encoding="utf-8"))
            if stored["format"] > FORMAT:
                raise Refused(f"{file} was written by a newer Treadle. Upgrade to open it.")
            tree = {s: secrets.conceal(dict(stored[s]), s, is_stored=True) for s in SLOTS}
            source = _without_secrets(Source(**stored["recipe"]))
            moved = source.moved(Path(tree["run"]["dir"]), folder.absolute())
        except FileNotFoundError:
            raise Refused(f"{folder} is not a run folder: it has no config.yaml.") from None
        except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError) as error:
            raise Refused(f"{file} is damaged: {type(error).__name__}: {error}") from None
        tree["run"]["dir"] = str(folder.absolute())
        sources.note_copy(moved, folder.absolute() / "recipe")
        return cls(tree, source, folder.absolute() / "recipe")

    def override(self, overrides: Overrides) -> Config:
        """Another config. Unless `overrides` give `run.dir`, it is derived afresh."""
        sources.use(self.source, self.sources_in)
        overrides = grammar.as_lines(overrides)
        tree = {slot: secrets.reveal(node, slot) for slot, node in self.tree.items()}
        tree["run"]["dir"] = None
        grammar.apply(tree, map(grammar.Override.parse, overrides), Path.cwd())
        if dropped := SLOTS.keys() - tree.keys():
            raise Refused(f"~{min(dropped)}: a run's slot can be swapped but not dropped.")
        source = dataclasses.replace(self.source, overrides=[*self.source.overrides, *overrides])
        return self._settle(tree, source, self.sources_in)

    @classmethod
    def _settle(cls, given: Node, source: Source, sources_in: Path | None) -> Config:
        lengths = [key for key in LENGTH_KEYS if given["train"].get(key) is not None]
        if len(lengths) > 1:
            raise Refused(f"train: give only one of {' and '.join(lengths)}.")
        if not lengths:
            given["train"]["steps"] = DEFAULT_STEPS
        tree = {slot: build(given[slot], expected, slot)[1] for slot, expected in SLOTS.items()}
        whole = json.loads(json.dumps(tree))  # Down to the plainest types.
        tree = {slot: secrets.conceal(node, slot) for slot, node in whole.items()}
        run = tree["run"]
        run["name"] = run["name"] or source.name
        run["root"] = run["root"] or _from_environment("TREADLE_RUNS", Path("runs"))
        run["cache"] = run["cache"] or default_cache()
        _check_places(run)
        if not run["dir"]:
            stem = Path(run["root"], re.sub(r"[/\x00-\x1f]", "-", run["name"])[:60] + "-")
            as_given = identity.identity(whole, source.portable_paths)
            run["dir"] = identity.folder(stem, as_given)
        return cls(tree, _without_secrets(source), sources_in)

    def build(self, slot: str) -> Any:
        """A new object for a slot, such as `model`; for `callbacks`, a dict of them."""
        sources.use(self.source, self.sources_in)
        return build(secrets.reveal(self.tree[slot], slot), SLOTS[slot], slot)[0]

    @functools.cached_property
    def train(self) -> Train:
        return self.build("train")  # type: ignore[no-any-return]

    @functools.cached_property
    def run(self) -> Run:
        return self.build("run")  # type: ignore[no-any-return]

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """By dotted key, the settings that differ from their defaults and can change results."""
        sources.use(self.source, self.sources_in)
        return identity.identity(self.tree, self.source.portable_paths)

    @property
    def dir(self) -> Path:
        return Path(self.tree["run"]["dir"])

    @property
    def cache(self) -> Path:
        return Path(self.tree["run"]["cache"])

    def branching(self, step: int | None = None) -> str:
        """Overrides with which this run's command starts another from one of its checkpoints."""
        remote = (self.tree["run"].get("remote") or "").rstrip("/")
        lines = [f"run.parent={remote or self.dir}" + ("" if step is None else f":{step}")]
        if remote:  # The parent is read from there, since this disk may be gone by then.
            lines.append(f"run.remote={remote}-2")
        if self.run.inherit != "all":
            lines.append("run.inherit=all")
        if any(line.lstrip("+").startswith("run.dir=") for line in self.source.overrides) or (
            not self.dir.name.endswith(identity.digest(self.identity))
        ):  # The command names the folder, and would name it again.
            folders = (f"{self.dir}-{number}" for number in itertools.count(2))
            lines.append(f"run.dir={next(name for name in folders if not Path(name).exists())}")
        return shlex.join(lines)

    def to_dict(self) -> Node:
        return {"format": FORMAT, **self.tree, "recipe": dataclasses.asdict(self.source)}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True, width=100)


def load_recipe(recipe: RecipeLike, or_chain: bool = False) -> tuple[Any, str, Path | None, bool]:
    """The recipe, its name, its file, and whether that belongs to an installed package."""
    sources.note_loaded(None)
    found = _load(recipe)
    sources.note_loaded(found[2])
    if isinstance(found[0], ChainOfRuns) and not or_chain:
        raise Refused(f"{found[1]} is a chain, which only check, show, lock and train take.")
    return found


def _load(recipe: RecipeLike) -> tuple[Recipe | ChainOfRuns, str, Path | None, bool]:
    if isinstance(recipe, Recipe | ChainOfRuns):
        file = _file_of(recipe._module)
        if plugin := registry.plugin_of(recipe, "recipe"):
            return recipe, plugin.name, file, True
        if file:
            sys.modules[sources.MODULE] = recipe._module
        return recipe, file.stem if file else "run", file, False
    text = os.fspath(recipe)
    path = Path(os.path.abspath(text))  # noqa: PTH100  (normalises without following links)
    if path.is_file():
        module = sources.execute(path)
        if isinstance(found := getattr(module, "chain", None), ChainOfRuns):
            return found, path.stem, path, False
        found = getattr(module, "recipe", None)
        if not isinstance(found, Recipe):
            others = [name for name, value in vars(module).items() if isinstance(value, Recipe)]
            hint = f"Add `recipe = {others[-1] if others else 'Recipe(...)'}`."
            raise Refused(f"{path} defines no Recipe called `recipe`. {hint}")
        return found, path.stem, path, False
    is_installed = text in (plugin.name for plugin in registry.plugins("recipe"))
    if (path / "config.yaml").is_file() and not is_installed:
        raise Refused(
            f"{text} is a run folder, not a recipe. To resume it, repeat the command that "
            f"began it: `treadle show {text}` ends with its recipe file and overrides."
        )
    if text.endswith(".py") or os.sep in text:
        near = [file.name for file in path.parent.glob("*.py")]
        raise Refused(f"No recipe file {text}. {did_you_mean(path.name, near) if near else ''}")
    if Path(f"{text}.py").is_file() and not is_installed:
        raise Refused(f"No recipe named '{text}' is installed. Did you mean '{text}.py'?")
    plugin = registry.find("recipe", text)
    if not isinstance(found := plugin.load(), Recipe | ChainOfRuns):
        raise Refused(f"The recipe '{text}' of the package {plugin.package} is not a Recipe.")
    return found, plugin.name, _file_of(sys.modules[plugin.entry_point.module]), True


def _file_of(module: object) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).absolute() if file and Path(file).is_file() else None


def _module_of(target: str) -> str:
    while target not in sys.modules and "." in target:
        target = target.rpartition(".")[0]
    return target


def default_cache() -> str:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return _from_environment("TREADLE_CACHE", home / "treadle")


def _from_environment(variable: str, default: Path) -> str:
    given = os.environ.get(variable) or default
    return str(given if is_url(given) else Path(given).expanduser().absolute())


def _check_places(run: Node) -> None:
    variables = {"dir": "", "root": " (or TREADLE_RUNS)", "cache": " (or TREADLE_CACHE)"}
    for key, variable in variables.items():
        if is_url(run[key]):
            raise Refused(
                f"run.{key}{variable}: {run[key]} is a URL, and this must be a local folder. "
                "To keep the run in object storage, give run.remote=URL."
            )
    if run["remote"] is not None and not is_url(run["remote"]):
        raise Refused(
            f"run.remote: '{run['remote']}' is not a URL. Write s3://BUCKET/NAME, "
            "gs://BUCKET/NAME, or for a mounted disk file:///FOLDER/NAME."
        )


def _without_secrets(source: Source) -> Source:
    overrides = [secrets.shown_override(line) for line in source.overrides]
    return dataclasses.replace(source, overrides=overrides)
