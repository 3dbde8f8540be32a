"""A config declares its output layers and its training-only fields, so that nothing guesses them from names."""

from typing import Literal

import pytest

from blockport.model.config import (
    AttentionConfig,
    BlockConfig,
    Defaults,
    MixerConfig,
    ParallelMixerConfig,
    StochasticMixerConfig,
    TrainingOnly,
)
from blockport.model.config.base import omitted_while


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(MixerConfig, "variants", dict(MixerConfig.variants))


def output_tensors(mixer):
    return mixer.resolve(Defaults(16)).output_tensors(16)


def test_a_mixer_with_a_module_of_its_own_has_no_output_layer_until_it_declares_one():
    class Undeclared(AttentionConfig):
        type: Literal["undeclared"] = "undeclared"

        def build(self, hidden_size):
            raise NotImplementedError

    class Declared(Undeclared):
        output_modules = ("dense",)

    assert "dense.weight" in Undeclared().resolve(Defaults(16)).tensors(16)
    assert output_tensors(Undeclared()) is None
    assert output_tensors(StochasticMixerConfig(mixers={"a": Declared(), "b": Undeclared()})) is None
    assert output_tensors(Declared()) == ["dense.weight", "dense.bias"]


def test_a_misspelt_output_layer_counts_as_undeclared():
    class Misspelt(AttentionConfig):
        output_modules = ("dense", "dense_layer")

    assert output_tensors(Misspelt()) is None


def test_a_field_is_training_only_by_its_mark_and_not_by_its_name():
    class Chunked(AttentionConfig):
        chunk_size: int = 64
        dropout: float = 0.0
        noise: TrainingOnly[float] = 0.0

    assert AttentionConfig.training_fields() == {"lr_scale", "init_std", "dropout"}
    assert Chunked.training_fields() == {"lr_scale", "init_std", "noise"}
    assert MixerConfig.variants["ssd"].training_fields() == {"lr_scale", "init_std", "chunk_size"}


def test_a_later_option_is_stored_only_while_it_is_on():
    class Later(AttentionConfig):
        gain: float = omitted_while(1.0)

    def stored(**options):
        return StochasticMixerConfig(mixers={"a": Later(**options)}).model_dump()["mixers"]["a"]

    assert stored() == stored(gain=1.0) == AttentionConfig().model_dump()
    assert stored(gain=0.0)["gain"] == 0.0


def test_a_users_mixer_keeps_its_name_when_a_built_in_one_has_it_too():
    class Mine(AttentionConfig):
        type: Literal["parallel"] = "parallel"
        width: int = 3

    def parsed(**mixer):
        return type(BlockConfig.parse({"mixer": {"type": "parallel", **mixer}}).mixer)

    assert parsed() is parsed(width=5) is Mine
    assert parsed(mixers={"a": {"type": "attention"}}) is ParallelMixerConfig
