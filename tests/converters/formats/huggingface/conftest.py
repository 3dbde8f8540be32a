"""The Hugging Face tests share the tiny models that transformers saves here."""

import functools
from types import SimpleNamespace

import pytest

from support.hub_models import build, logits_of


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A model of `MODELS` as transformers saves it, with its logits."""

    @functools.cache
    def save(name):
        model, folder = build(name), tmp_path_factory.mktemp("hf") / "model"
        model.save_pretrained(folder)
        return SimpleNamespace(model=model, folder=folder, logits=logits_of(model))

    return save
