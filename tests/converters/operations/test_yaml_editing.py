"""Editing a YAML file keeps the lines that need no change, and comments follow their keys."""

import pytest
import yaml

from blockport.converters.operations.migration.splice import rewrite

CONFIG = """\
---
run:   { name: 'first' }  # Left alone.

# How much each step sees.
batch:
  # In tokens.
  length: 512
  truncate: False  # Keep documents whole.
data:
    shuffle: True
    sampling:
        seed: 7  # Lucky.
    paths:
    - a  # The larger one.
"""


def test_keys_move_between_sections_with_their_comments():
    document = yaml.safe_load(CONFIG)
    batch, data = document.pop("batch"), document["data"]
    data |= {"maximum_length": batch["length"], **data.pop("sampling")}
    document["schedule"] = {"truncate": batch["truncate"]}
    moves = {
        "batch.length": ["data.maximum_length"],
        "batch.truncate": ["schedule.truncate"],
        "data.sampling.seed": ["data.seed"],
    }
    assert rewrite(CONFIG, document, moves).splitlines() == [
        "---",
        "run:   { name: 'first' }  # Left alone.",
        "",
        "# How much each step sees.",
        "data:",
        "    shuffle: True",
        "    paths:",
        "    - a  # The larger one.",
        "    # In tokens.",
        "    maximum_length: 512",
        "    # Lucky.",
        "    seed: 7",
        "schedule:",
        "  # Keep documents whole.",
        "  truncate: false",
    ]


def test_an_unchanged_document_keeps_every_byte():
    assert rewrite(CONFIG, yaml.safe_load(CONFIG), {}) == CONFIG


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a:\n  b: 1\nz:  0\n", "a:\n  b: true\nz:  0\n"),
        ("a: {b: 1}\nz:  0\n", "a:\n  b: 2\nz:  0\n"),
        ("a:\n  b: 1\nz:  0\n", "a: {}\nz:  0\n"),
        ("a:\n  b: 1  # Gone.\n  c:  2\n", "# Gone.\na:\n  c:  2\n"),
        ("a: &x\n  b: 1\nz:  *x\n", "a: &x\n  b: 2\nz:  {b: 1}\n"),
        ("a: &x 1\nz:  [*x, *x]\n", "z:  [1, 1]\n"),
        ("a:  &x {b: 1}\nz:\n  <<: *x\n", "a:  &x {b: 1}\nz:\n  b: 2\n"),
    ],
)
def test_only_what_changes_is_written_again(old, new):
    assert rewrite(old, yaml.safe_load(new), {}) == new


def test_a_removed_key_does_not_come_back_through_a_merge_key():
    text = "a: &x {b: 1}\nz:\n  <<: *x\n  b: 2  # Why.\n  c: 3\n"
    document = {"a": {"b": 1}, "z": {"c": 3}}
    edited = rewrite(text, document, {})
    assert yaml.safe_load(edited) == document
    assert "# Why." in edited
