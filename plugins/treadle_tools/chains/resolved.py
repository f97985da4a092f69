"""A chain with its overrides applied: each step's settings, and the folder that they give it.

A step's folder is named by a hash of its settings, in which an earlier step counts by its own
folder's name. So a change gives new folders to that step and to those that use it, and no others.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from treadle.config import identity, secrets
from treadle.config.overrides import Overrides, as_lines, spelled
from treadle.config.recipe import Recipe
from treadle.config.resolved import Config, RecipeLike, load_recipe
from treadle.config.schema import Type, signature_of
from treadle.config.tree import PLUGIN, TARGET, plain
from treadle.contracts.component import LocalPath, PathOrName
from treadle.errors import Refused, did_you_mean
from treadle.redaction import is_url
from treadle_tools.chains import routing
from treadle_tools.chains.chain import Chain
from treadle_tools.chains.links import Link, RunLink, WorkLink
from treadle_tools.chains.routing import Line
from treadle_tools.chains.steps import (
    MODEL_SETTINGS,
    Evaluate,
    Export,
    Merge,
    Train,
    Work,
    models_of,
)

_OWN_KEYS = ("run.dir", "run.root", "run.name")
"""Without a step's name, these are the chain's."""
_GIVEN_BY_START = re.compile(r"tokenizer\b.*|model\.(pretrained|revision)|run\.(parent|inherit)")
_CHECKPOINTS = {Train: ("best",), Merge: ("best", "all"), Evaluate: ("best", "start")}


@dataclass(frozen=True)
class ResolvedChain:
    name: str
    folder: Path
    links: Mapping[str, Link]
    overrides: list[str]
    """As given, without their secrets."""
    portable_paths: Mapping[str, str]

    @property
    def runs(self) -> list[RunLink]:
        return [link for link in self.links.values() if isinstance(link, RunLink)]

    def to_dict(self) -> dict[str, Any]:
        steps = {name: link.to_dict() for name, link in self.links.items()}
        return {"dir": str(self.folder), "steps": steps}

    def to_yaml(self) -> str:
        values = json.loads(json.dumps(self.to_dict()))  # Down to the plainest types.
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=100)


def resolve(recipe: RecipeLike, overrides: Overrides = ()) -> Config | ResolvedChain:
    """`Config.resolve`, for a recipe or a chain. This writes nothing."""
    lines = as_lines(overrides)
    found, name, file, is_installed = loaded = load_recipe(recipe, or_chain=True)
    if not isinstance(found, Chain):
        return Config.of(loaded, lines)
    return _Resolver(found, name, file, is_installed).resolve(lines)


@dataclass
class _Resolver:
    chain: Chain
    name: str
    file: Path | None
    is_installed: bool
    names: list[str] = field(default_factory=list)
    """Of all steps, dropped ones too."""
    links: dict[str, Link] = field(default_factory=dict)
    portable: dict[str, str] = field(default_factory=dict)
    """Paths as they count in a hash, which must not change when the folders move."""

    def resolve(self, overrides: list[str]) -> ResolvedChain:
        stored = [Line.parse(line, folder) for line, folder in self.chain._overrides]
        given = [Line.parse(line, Path.cwd()) for line in overrides]
        function = self.chain._function
        inputs = signature_of(function).settings
        values = routing.settings_from(function, [x for x in stored + given if x.key in inputs])
        self._note_paths(values)
        steps = routing.steps_from(function, routing.validated(function, values))
        self.names = list(steps)
        self._place([line for line in stored + given if line.key in _OWN_KEYS])
        stored, given = (
            [line for line in lines if line.key not in (*inputs, *_OWN_KEYS)]
            for lines in (stored, given)
        )
        routing.refuse_strays(stored + given, steps, inputs)
        dropped = {line.key for line in stored + given if line.key in steps}
        for name, step in steps.items():
            if name in dropped:
                continue
            if isinstance(step, Work):
                link: Link = self._work(name, step, routing.lines_for(name, stored + given, False))
            else:
                link = self._run(
                    name, Train(step) if isinstance(step, Recipe) else step, stored, given
                )
            self.links[name] = link
            self.portable[str(link.result)] = link.folder.name
        if not any(isinstance(link, RunLink) for link in self.links.values()):
            raise Refused(
                "A chain needs a step that trains. The others are commands by themselves."
            )
        shown = [secrets.shown_override(line) for line in overrides]
        return ResolvedChain(self.name, self.folder, self.links, shown, self.portable)

    def _place(self, lines: Sequence[Line]) -> None:
        """The chain's folder is found as a run's is, but has no hash."""
        recipe = Recipe(data="treadle:synthetic")
        for line in lines:
            recipe = recipe.override(str(line), folder=line.folder)
        config = Config.of((recipe, self.name, None, False), [])
        self.name = config.tree["run"]["name"]
        self.folder = config.dir if recipe.run.dir else config.dir.with_name(config.dir.name[:-9])

    def _note_paths(self, values: Any) -> None:
        anchor = self.file.parent if self.file and not self.is_installed else Path.cwd()
        self.portable = identity.portable_paths(values, anchor) | self.portable

    def _run(self, name: str, step: Train, stored: list[Line], given: list[Line]) -> RunLink:
        recipe = step.recipe
        own = [line.within_step() for line in stored + given if line.head == name]
        start = self._earlier(step.start, f"{name}.start", Train) if step.start else None
        if recipe.run.dir or any(line.key in ("run.dir", "run.root") for line in own):
            raise Refused(
                f"{name}.run.dir: a step lies in its chain's folder, which run.dir=FOLDER places."
            )
        starting: list[str] = []
        if start and step.start:
            if taken := [line.key for line in own if _GIVEN_BY_START.fullmatch(line.key)]:
                raise Refused(f"{name}.{taken[0]}: that comes from the step {start.name}.")
            recipe, starting = _started(recipe, start, step.start)
        with routing.in_step(name):
            for folder, group in self._reaching(name, stored, start):
                recipe = recipe.override(*group, folder=folder)
            lines = [x for _, group in self._reaching(name, given, start) for x in group]
            config = Config.of((recipe, self.name, self.file, self.is_installed), lines + starting)
        if "train" not in config.run.stages:
            raise Refused(f"{name}.run.stages: a chain's run must train. Add `train`.")
        return RunLink(name, self._placed(name, config, recipe, own, start), start)

    def _reaching(
        self, name: str, lines: list[Line], start: Link | None
    ) -> list[tuple[Path, list[str]]]:
        """A run's overrides, grouped by the folder that their paths are relative to."""
        reaching = [
            line
            for line in routing.lines_for(name, lines, is_training=True)
            if not (start and _GIVEN_BY_START.fullmatch(line.key))
        ]
        groups = itertools.groupby(reaching, key=lambda line: line.folder)
        return [(folder, list(map(str, group))) for folder, group in groups]

    def _placed(
        self, name: str, config: Config, recipe: Recipe, own: list[Line], start: Link | None
    ) -> Config:
        """`config` with its folder in the chain's, and names that tell it from the other steps."""
        portable = config.source.portable_paths | self.portable
        if start and (parent := config.run.parent):
            portable[parent] = start.folder.name + parent.removeprefix(str(start.folder))
        source = dataclasses.replace(config.source, portable_paths=portable)
        config = dataclasses.replace(config, source=source)
        run = dict(config.tree["run"])
        # A name of its own gives a step a new folder, as it does any run.
        is_named = recipe.run.name or any(line.key == "run.name" for line in own)
        stem = re.sub(r"[^\w.-]", "-", f"{name}-{run['name']}")[:60] if is_named else name
        folder = self.folder / f"{stem}-{identity.digest(config.identity)}"
        run |= {
            "dir": str(folder),
            "name": f"{self.name}-{stem}",
            "group": run["group"] or self.name,
        }
        if remote := secrets.reveal(run["remote"], "run.remote"):
            place, mark, query = remote.partition("?")
            remote = f"{place.rstrip('/')}/{folder.name}{mark}{query}"
            run["remote"] = secrets.conceal(remote, "run.remote")
        return dataclasses.replace(config, tree=config.tree | {"run": run})

    def _work(self, name: str, step: Work, lines: list[Line]) -> WorkLink:
        kind: type = type(step)
        prefix = f"{name}."
        known = signature_of(kind).settings
        values = {
            key: self._located(key, plain(value, known[key].type, self.chain._steps_folder, key))
            for key, value in vars(step).items()
        }
        for line in lines:
            if kind is Evaluate and line.head in ("task", "train"):
                values["overrides"] = [*values["overrides"], str(line)]
                continue
            [(key, value)] = routing.settings_from(kind, [line], prefix).items()
            values[key] = self._located(key, value, line.folder)
        self._note_paths(values)
        step = kind(**routing.validated(kind, values, prefix))
        _refuse_contradictions(name, step)

        needs: dict[str, Link] = {}
        models = {model: model for model in models_of(step)}
        for model in models:
            if model.partition(":")[0] in self.names or not _is_model(model):
                link = self._earlier(model, name, kind)
                needs[link.name] = link
                models[model] = str(link.result) + model.removeprefix(link.name)
        for other in step.held_out if isinstance(step, Evaluate) else ():
            if not isinstance(run := self.links.get(other), RunLink):
                runs = [n for n, link in self.links.items() if isinstance(link, RunLink)]
                hint = did_you_mean(other, runs)
                raise Refused(f"{name}.held_out: '{other}' is no earlier training step. {hint}")
            needs[other] = run

        def portable(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(portable, value))
            return self.portable.get(value, value) if isinstance(value, str) else value

        settings = {key: portable(value) for key, value in vars(step).items()}
        changed = {k: v for k, v in settings.items() if v not in (known[k].default, [])}
        counted = {kind.__name__: changed, "after": sorted(n.folder.name for n in needs.values())}
        folder = self.folder / f"{name}-{identity.digest(counted)}"
        return WorkLink(name, step, folder, needs, models, settings)

    def _located(self, key: str, value: Any, folder: Path | None = None) -> Any:
        """With the models that are folders as absolute paths. A step's name comes first."""
        if key not in MODEL_SETTINGS:
            return value
        if isinstance(value, list):
            return [self._located(key, each, folder) for each in value]
        if not isinstance(value, str) or value.partition(":")[0] in self.names:
            return value
        folder = folder or self.chain._steps_folder
        is_checkpoint = ":" in value and (folder / value.rpartition(":")[0]).is_dir()
        return plain(value, Type(LocalPath if is_checkpoint else PathOrName), folder, key)

    def _earlier(self, reference: str, key: str, user: type) -> Link:
        """The step that `STEP` or `STEP:CHECKPOINT` names, which must give a model."""
        name, _, checkpoint = reference.partition(":")
        if (link := self.links.get(name)) is None:
            if name in self.names:
                raise Refused(f"{key}: it needs the step {name}, which must come before it.")
            hint = did_you_mean(name, self.links)
            raise Refused(f"{key}: '{reference}' is no earlier step, and no folder. {hint}")
        if isinstance(link, WorkLink) and not link.gives_model:
            raise Refused(f"{key}: the step {name} gives no model that another step can use.")
        allowed = _CHECKPOINTS.get(user, ("best",)) if isinstance(link, RunLink) else ()
        if reference != name and checkpoint not in allowed:
            choices = ", ".join([name, *(f"{name}:{each}" for each in allowed)])
            raise Refused(f"{key}: '{reference}' is none of {choices}.")
        if (
            checkpoint == "best"
            and isinstance(link, RunLink)
            and link.config.train.eval_tokens == 0
        ):
            raise Refused(f"{key}: {name} doesn't validate, so it has no best checkpoint.")
        return link


def _is_model(text: str) -> bool:
    """Whether it has the form of a path, a URL or a name on the hub, which a step's name hasn't."""
    return os.sep in text or is_url(text)


def _started(recipe: Recipe, start: Link, reference: str) -> tuple[Recipe, list[str]]:
    """The recipe, and last overrides, with which a run begins where `start` ended."""
    if isinstance(start, RunLink):
        theirs = {
            slot: secrets.reveal(start.config.tree[slot], slot) for slot in ("model", "tokenizer")
        }
        recipe = recipe.replace(
            model=recipe.model or theirs["model"], tokenizer=theirs["tokenizer"]
        )
        parent = str(start.folder) + reference.removeprefix(start.name)
        return recipe, [f"run.parent={spelled(parent, '')}", "run.inherit=weights"]
    if recipe.model is None and (run := start.first_run()):
        kind = {k: v for k, v in run.config.tree["model"].items() if k in (PLUGIN, TARGET)}
        recipe = recipe.replace(model=kind)
    path = spelled(start.result, "")
    lines = [f"model.pretrained={path}", "~model.revision", "tokenizer=treadle:hf"]
    return recipe, [*lines, f"tokenizer.path={path}", "~run.parent"]


def _refuse_contradictions(name: str, step: Work) -> None:
    if isinstance(step, Merge):
        if (step.add is None) != (step.subtract is None):
            raise Refused(f"{name}: add and subtract go together: a chat model, and its base.")
        has_all = any(model.endswith(":all") for model in step.models)
        if step.weights and (has_all or len(step.weights) != len(step.models)):
            raise Refused(f"{name}.weights: give one for each model, and none with STEP:all.")
        if len(step.models) == 1 and not (step.add or has_all):
            raise Refused(f"{name}: there is nothing to merge. Name another model.")
    elif isinstance(step, Export) and step.dtype == "q8_0" and step.format != "gguf":
        raise Refused(f"{name}.dtype: q8_0 is a type of GGUF files. Try: {name}.format=gguf")
    elif isinstance(step, Evaluate) and not (step.held_out or step.tasks):
        raise Refused(f"{name}: there is nothing to measure. Give held_out or tasks.")
