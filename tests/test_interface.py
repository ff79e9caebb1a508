"""What is public. A later release may add to it, but may not take from it or change it."""

import json

import pytest

from tests.interface import PINNED, breaks, current, signature_of


def test_nothing_public_is_gone_or_changed():
    assert breaks(json.loads(PINNED.read_text()), current()) == []


def changes_to(function):
    return breaks({"f": signature_of(lambda a, b=1, *, c=2: 0)}, {"f": signature_of(function), "g": {"a": "required"}})


@pytest.mark.parametrize("function", [lambda a, b=1, d=3, *, c=2: 0, lambda a, b=1, *, d=3, c=2, **more: 0])
def test_a_release_may_add(function):
    assert changes_to(function) == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b=1: 0, "f: c was 2, and is gone"),
        (lambda a, d=1, *, c=2: 0, "f: b was #1 1, and is gone"),
        (lambda a, b=True, *, c=2: 0, "f: b was #1 1, and is #1 True"),
        (lambda a, d=3, b=1, *, c=2: 0, "f: b was #1 1, and is #2 1"),
        (lambda a, *, b=1, c=2: 0, "f: b was #1 1, and is 1"),
        (lambda a, /, b=1, *, c=2: 0, "f: a was #0 required, and is gone"),
        (lambda a, b=1, *, c=2, d: 0, "f: d is new and required"),
    ],
)
def test_a_change_is_a_break(function, message):
    assert changes_to(function)[0] == message


def test_a_removal_is_a_break():
    assert breaks({"f": {}}, {}) == ["f is gone"]
