"""Runs a recipe's Python files, from where they lie or from a run folder's copy."""

import ast
import importlib
import os
import pkgutil
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from treadle.config.moved import present_path
from treadle.errors import Refused, did_you_mean

MODULE = "treadle_recipe"
"""The module name of a recipe file in every process, wherever the file lies."""


class EnoughLoaded(BaseException):
    """Ends a script that is run only for its definitions, at its call of `treadle.train`."""


@dataclass
class _Loading:
    """Python has one `sys.modules`, so only one recipe's files are importable at a time.

    A config names its own with `use` before it builds anything. The switch waits until `locate`
    needs an import, so that merely reading a run folder changes nothing and executes nothing.
    """

    definitions_only: bool = False
    folder: Path | None = None
    """The folder that the present recipe added to `sys.path`."""
    present: Path | None = None
    """The recipe file, or the run's copy of it, whose modules are importable."""
    wanted: "tuple[Source, Path] | None" = None
    """The source that is to be importable next, and the folder of its files."""
    copies: "dict[Path, Source]" = field(default_factory=dict)
    """By the folder of a run's copy, its source with the paths as they are now."""


loading = _Loading()


@dataclass(frozen=True)
class Source:
    """Where a config came from."""

    name: str
    file: str | None = None
    files: list[str] = field(default_factory=list)
    """The recipe file and what it imported from beside it, relative to its folder."""
    import_paths: list[str] = field(default_factory=list)
    """Other folders from which the recipe's components were imported."""
    overrides: list[str] = field(default_factory=list)
    portable_paths: dict[str, str] = field(default_factory=dict)
    """For the run's identity: each path as it would be written wherever the checkout lies."""

    def moved(self, old: Path, new: Path) -> "Source":
        """With the paths that have gone along with a run folder, from `old` to `new`."""

        def follow(path: str) -> str:
            beside = os.path.normpath(new / os.path.relpath(path, old))
            return beside if not Path(path).exists() and Path(beside).exists() else path

        file = self.file and follow(self.file)
        return replace(self, file=file, import_paths=list(map(follow, self.import_paths)))


def execute(file: Path, text_from: Path | None = None) -> types.ModuleType:
    """Run a recipe file as `MODULE`, reading its text from a copy if one is given."""
    text_from = text_from or file
    _import_from(text_from.parent)
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.__file__ = str(file)
    try:
        exec(compile(text_from.read_bytes(), text_from, "exec", dont_inherit=True), vars(module))
    except EnoughLoaded:
        pass
    except (Exception, SystemExit) as error:
        raise Refused(_describe(error, text_from)) from None
    return module


def files_beside(file: Path) -> list[str]:
    """`file` and the modules of its folder that it imports, at once or later, relative to that."""
    folder = file.parent
    found: set[Path] = set()
    waiting = {file, *_modules_in(folder).values()}
    while waiting:
        found.add(path := waiting.pop())
        for stem in _imported_by(path, folder):
            candidates = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
            waiting |= {c for c in candidates if c.is_file() and c.is_relative_to(folder)} - found
    return [file.name, *sorted(path.relative_to(folder).as_posix() for path in found - {file})]


def _imported_by(file: Path, folder: Path) -> Iterator[Path]:
    """Where each module that `file` names, and each package above it, would lie in `folder`."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                stem = file.parents[min(level, len(file.parents)) - 1] if level else folder
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    yield (stem := stem / part)


def import_roots(modules: Iterable[str]) -> list[str]:
    """The folders, outside the Python installation, from which `modules` were imported."""
    roots = set()
    for name in modules:
        if name != MODULE and (file := getattr(sys.modules.get(name), "__file__", None)):
            path = Path(file).absolute()
            root = path.parents[name.count(".") + (path.name == "__init__.py")]
            if not any(root.is_relative_to(prefix) for prefix in (sys.prefix, sys.base_prefix)):
                roots.add(str(root))
    return sorted(roots)


def note_loaded(file: Path | None) -> None:
    """This recipe file has just been executed or imported where it lies."""
    loading.present, loading.wanted = file, None


def note_copy(source: Source, copy: Path) -> None:
    """A run folder has been read, whose copy of the recipe's files may have changed."""
    loading.copies[copy] = source
    if loading.present and loading.present.parent == copy:
        loading.present = None
    use(source, copy)


def use(source: Source, folder: Path | None) -> None:
    """Have `locate` find the recipe's own components among its files in `folder`."""
    loading.wanted = (loading.copies.get(folder, source), folder) if folder else None


def _switch_to(source: Source, folder: Path) -> None:
    file = folder / (source.files[0] if source.files else "")
    if file == loading.present:
        return
    loading.present = file
    sys.modules.pop(MODULE, None)
    _import_from(folder)
    sys.path.extend(root for root in source.import_paths if root not in sys.path)
    if source.file:
        sys.modules[MODULE] = _Deferred(Path(source.file), file)


def locate(path: str) -> Any:
    """The object at a dotted import path."""
    if loading.wanted:
        wanted, loading.wanted = loading.wanted, None
        _switch_to(*wanted)
    try:
        if path.startswith(f"{MODULE}."):
            found: Any = sys.modules[MODULE]
            for part in path.split(".")[1:]:
                found = getattr(found, part)
            return found
        return pkgutil.resolve_name(present_path(path))
    except (ImportError, AttributeError, KeyError, ValueError) as error:
        raise Refused(f"Can't import {path}: {error}") from None


class _Deferred(types.ModuleType):
    """Stands for a recipe file, which is run only if something that it defines is needed."""

    def __init__(self, file: Path, text_from: Path) -> None:
        super().__init__(MODULE)
        self._paths = (file, text_from)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        loading.definitions_only = True
        try:
            return getattr(execute(*self._paths), name)
        finally:
            loading.definitions_only = False


def _import_from(folder: Path) -> None:
    """Make `folder` importable in place of the last recipe's, whose files may have equal names."""
    if loading.folder is not None:
        for name in _modules_in(loading.folder):
            del sys.modules[name]
        if str(loading.folder) in sys.path:
            sys.path.remove(str(loading.folder))
    loading.folder = None
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Last, so that a file called `datasets.py` shadows nothing.
        loading.folder = folder
    importlib.invalidate_caches()


def _modules_in(folder: Path) -> dict[str, Path]:
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(str(folder)) and name != MODULE:
            stem = folder.joinpath(*name.split("."))
            if Path(file) in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"):
                found[name] = Path(file)
    return found


def _describe(error: BaseException, file: Path) -> str:
    """One line that names the deepest place in the user's own files."""
    if isinstance(error, SyntaxError):
        return f"{error.filename or file}, line {error.lineno}: {error.msg}"
    own = {str(file), *map(str, _modules_in(file.parent).values())}
    stack = [f for f in traceback.extract_tb(error.__traceback__) if f.filename[:1] != "<"]
    frames = [f for f in stack if f.filename in own or Path(f.filename).parent == file.parent]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else str(file)
    if isinstance(error, Refused):
        return f"{place}: {error}"
    last, origin = stack[-1], ""
    if last not in frames and not Path(last.filename).is_relative_to(Path(__file__).parents[1]):
        origin = f" (raised in {last.filename}, line {last.lineno})"
    return f"{place}: {type(error).__name__}: {error}{origin}{_hint(error)}"


def _hint(error: BaseException) -> str:
    words = str(error).split("'")
    if isinstance(error, ImportError) and words[0] == "cannot import name " and error.name:
        names = getattr(sys.modules.get(error.name), "__all__", ())
        return f". {did_you_mean(words[1], names)}" if names else ""
    if isinstance(error, TypeError) and "unexpected keyword argument" in words[0]:
        import treadle

        owner = getattr(treadle, words[0].partition(".")[0], None)
        if fields := getattr(owner, "__dataclass_fields__", None):
            return f". {did_you_mean(words[1], (f for f in fields if not f.startswith('_')))}"
    return ""
