"""Every command, flag, key, import and link that the manual names exists."""

import ast
import functools
import importlib
import re
import shlex

import pytest

import make_reference
import treadle
from manual import PAGES, ROOT, blocks, commands, flags, prose
from treadle.config import registry
from treadle.config.schema import signature_of
from treadle.config.tree import SLOTS
from treadle_tools.chains.resolved import resolve

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
FILE_ENDINGS = {"json", "jsonl", "yaml", "py", "md", "safetensors", "model", "txt", "log", "bin"}
OVERRIDE = re.compile(r"[+~]*([a-z_]+(?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)


@functools.cache
def settings(kind):
    """By plugin, of the built-ins."""
    own = [plugin for plugin in registry.of_package("treadle") if plugin.kind == kind]
    return {plugin.name: set(signature_of(plugin.load()).settings) for plugin in own}


@functools.cache
def own_names(page):
    """The fields and plugins that the page's own code defines, or the example that it is about."""
    code = "".join(block.text for block in blocks(page) if block.language in ("python", "toml"))
    if "treadle-moe" in page.read_text():
        code += "".join(file.read_text() for file in (ROOT / "docs/examples").rglob("*.py"))
        code += (ROOT / "docs/examples/treadle-moe/pyproject.toml").read_text()
    names = set(re.findall(r"(?m)^ {4}(\w+): |^(\w+) = \"\w+\.[\w.]+:|\"(\w+)\": conf", code))
    made = re.findall(r"plugins new ([\w-]+)", page.read_text())
    return {name for groups in names for name in groups} | {n.replace("-", "_") for n in made}


def mistake(word, page, chosen=None):
    """What is wrong with a key or an override, if anything. `chosen` has plugins by slot."""
    key, value = OVERRIDE.fullmatch(word).groups()
    slot, *rest = key.split(".")
    if slot not in SLOTS:
        return f"{word}: no such section"
    kind, plugin = SLOTS[slot].kind, (chosen or {}).get(slot)
    if slot == "callbacks" and rest:
        kind, plugin, rest = (
            "callback",
            (chosen or {}).get(f"callbacks.{rest[0]}", rest[0]),
            rest[1:],
        )
    if not rest:
        names = [name.removeprefix("treadle:") for name in (value or "").split(",")]
        names = [name for name in names if re.fullmatch("[a-z_0-9]+", name) and name != "null"]
        unknown = {*names} - {*settings(kind), *own_names(page)} if kind else ()
        return f"{word}: no such {kind}" if unknown else None
    if kind is None:
        known = set(signature_of(SLOTS[slot].record).settings)
    else:
        known = settings(kind).get(plugin) or set().union(*settings(kind).values())
    return (
        None if rest[0] in known | own_names(page) or rest[0].isupper() else f"{word}: no such key"
    )


def mistakes_in(words, page):
    """In the arguments of one `treadle` command."""
    name = "treadle"
    while words and f"{name} {words[0]}" in commands():
        name, words = f"{name} {words[0]}", words[1:]
    if hasattr(commands()[name], "commands") and words and re.fullmatch("[a-z]+", words[0]):
        yield f"{name} {words[0]}: no such command"
        return
    for word in words:
        if word.startswith("--") and word.partition("=")[0] not in {
            *flags(commands()[name]),
            "--help",
        }:
            yield f"{name} {word}: no such flag"
    if name.split()[-1] not in ("train", "check", "prepare", "show", "lock", "sweep"):
        return
    overrides = [word for word in words if OVERRIDE.fullmatch(word) and re.search("^~|=", word)]
    chosen = dict(word.lstrip("+").split("=", 1) for word in overrides if "=" in word)
    if not (words and words[0].endswith("_assistant")):  # Resolving a chain checks its keys.
        yield from filter(None, (mistake(word, page, chosen) for word in overrides))
    if name.startswith("treadle plugins") or not words or not re.fullmatch(r"[a-z_0-9]+", words[0]):
        return
    if words[0] in {plugin.name for plugin in registry.plugins("recipe")}:
        literal = not re.search(r"[$…]|\b[A-Z]{1,}\b(?<![0-9]B)", " ".join(overrides))
        if name != "treadle sweep" and literal and not own_names(page) & {*chosen.values()}:
            try:
                resolve(words[0], overrides)
            except treadle.Refused as error:
                yield f"{name} {' '.join(words)}: {error}"
    elif words[0] not in own_names(page) and name != "treadle show":
        yield f"{name} {words[0]}: no such recipe"


def command_lines(page):
    """The words after `treadle` in each command of a console block, or between backticks."""
    lines = re.findall(r"`(treadle [^`]+)`", prose(page).replace("\n", " "))
    for block in blocks(page):
        if block.language in ("console", "text", "sh"):
            own = block.text.replace("\\\n", " ").splitlines()
            prompted = [line[2:] for line in own if line.startswith("$ ")]
            lines += prompted or [line for line in own if line.startswith("treadle ")]
    for line in lines:
        words = shlex.split(line, comments=True)
        for index, word in enumerate(words):
            if word.rpartition("/")[2] == "treadle" and words[index - 1 : index] != ["test"]:
                rest = words[index + 1 :]
                ends = [i for i, word in enumerate(rest) if word in ("|", "&&", ">", ";", "&")]
                yield rest[: ends[0]] if ends else rest
                break


@each_page
def test_commands_flags_and_keys_exist(page):
    found = [problem for words in command_lines(page) for problem in mistakes_in(words, page)]
    text = prose(page)
    if page.name == "migrating.md":  # Only the last column of its tables is Treadle's.
        text = re.sub(r"(?m)^\|.*\|(?=.*\|)", "", text)
    for span in re.findall(r"`([^`\n]+)`", text):
        for word in span.split() if re.match(r"[+~]?[a-z_.]+=", span) else [span]:
            key = match[1].split(".") if (match := OVERRIDE.fullmatch(word)) else [""]
            is_key = key[0] in SLOTS and (match[2] is not None or key[-1] not in FILE_ENDINGS)
            is_method = len(key) == 2 and key[1] in METHODS
            if is_key and not is_method and (problem := mistake(word, page)):
                found.append(problem)
    assert found == []


METHODS = {
    name for kind in ("Dataset", "Tokenizer", "Model") for name in dir(getattr(treadle, kind))
}


def test_the_checker_finds_mistakes():
    line = "train quickstart --dryrun model=gtp train.step=1 callbacks.checkpoint.evry=2"
    assert len(list(mistakes_in(line.split(), PAGES[0]))) == 5
    assert list(mistakes_in(["trian"], PAGES[0])) == ["treadle trian: no such command"]


@each_page
def test_python_blocks_parse_and_import_what_exists(page):
    for block in blocks(page):
        for node in ast.walk(ast.parse(block.text)) if block.language == "python" else ():
            if isinstance(node, ast.ImportFrom) and re.match(
                r"treadle(_plugins|_recipes)?\b", node.module or ""
            ):
                module = importlib.import_module(node.module)
                assert [n.name for n in node.names if not hasattr(module, n.name)] == []


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [p.name for p in (ROOT / "docs").glob("*.md") if f"docs/{p.name}" not in readme] == []


def test_the_reference_is_current():
    stored = make_reference.FILE.read_text()
    assert stored == make_reference.page(), "Run: python tests/support/make_reference.py"


def test_every_built_in_setting_is_documented():
    from treadle_tools.description import describe

    described = [describe(plugin) for plugin in registry.of_package("treadle")]
    assert [d.name for d in described if not d.doc] == []
    assert [f"{d.name}.{s.name}" for d in described for s in d.settings if not s.doc] == []
