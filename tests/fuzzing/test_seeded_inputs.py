"""The fuzzer's targets on seeded input."""

import random

import pytest

from fuzzing.targets import TARGETS, attempt

QUICK = {"header", "pytorch", "archive", "form", "xet"}


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_accepted_or_refused_and_nothing_else(name):
    rng = random.Random(name)
    outcomes = {attempt(name, rng.randbytes(64)) for _ in range(600 if name in QUICK else 50)}
    assert outcomes == {True, False}
