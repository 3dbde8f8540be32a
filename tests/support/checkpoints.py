"""Checkpoints written by Fast-LLM, with the logits that it computed for them."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "legacy-hybrid"
EXAMPLE_LOGITS = ROOT / "examples" / "legacy-hybrid-logits.safetensors"
FIXTURES = Path(os.environ.get("BLOCKPORT_FIXTURES") or ROOT / "tests" / "fixtures")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Fixture:
    name: str

    @property
    def folder(self):
        return FIXTURES / self.name

    @property
    def checkpoint(self):
        return self.folder / "checkpoint"

    @property
    def expected(self):
        return self.folder / "expected.safetensors"

    @property
    def about(self):
        return json.loads((self.folder / "about.json").read_text())

    def __str__(self):
        return self.name


def lacking(reason):
    """Skip a test that needs something which is not here. CI has everything, so there it fails."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def fill(disk):
    """Returns the file that takes all the room that was left."""
    with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return disk / "ballast"


def fixture(name):
    assert (FIXTURES / name).is_dir(), f"{name} is not in {FIXTURES}"
    return Fixture(name)


def fixtures(*formats):
    """Every fixture at hand in one of these containers."""
    found = [Fixture(path.parent.relative_to(FIXTURES).as_posix()) for path in sorted(FIXTURES.glob("*/*/about.json"))]
    assert found, f"no fixtures in {FIXTURES}"
    return [each for each in found if each.about["format"] in formats]
