"""What was public in a release stays public, and nothing becomes public by accident."""

import re

import pytest

from manual import ROOT
from public_api import MODULES, breaks, entries, recorded, surface
from treadle import Component


def test_nothing_recorded_has_broken():
    assert list(breaks(recorded(), surface())) == []


def test_additions_are_recorded():
    assert surface() == recorded(), "If it is meant, run: python tests/support/public_api.py"


def test_the_manual_lists_each_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    names = [name.rpartition(".") for name in surface()]
    assert [name for module, _, name in names if module in MODULES and name not in listed] == []


@pytest.mark.parametrize(
    ("after", "compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda z, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_guard_tells_additions_from_breaks(after, compatible):
    before = entries("f", lambda a, b=1, *, c=2: 0)
    assert (not list(breaks(before, entries("f", after)))) == compatible


def test_the_guard_protects_subclasses():
    def contract(**methods):
        return entries("C", type("C", (Component,), methods))

    def required(self): ...

    required.__isabstractmethod__ = True
    before = contract(hook=lambda self, ctx: 0)
    assert not list(breaks(before, contract(hook=lambda self, ctx: 0, more=lambda self: 0)))
    assert list(breaks(before, contract(hook=lambda self, ctx, more=0: 0)))
    assert list(breaks(before, contract(hook=lambda self, ctx: 0, more=required)))
