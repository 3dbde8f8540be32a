"""The `independent` check compares a checkpoint of a built-in type with transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import blockport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import as_source
from blockport.converters.parity import against_transformers
from blockport.converters.parity.execution import forward

RMS = {"type": "rms_norm"}
MLP = {"intermediate_size": 20, "gated": True}
ATTENTION = {"type": "attention", "heads": 4, "head_groups": 2, "rotary": {"type": "default"}}
SIZES = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 3}
LLAMA = {**SIZES, "intermediate_size": 20, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": {**LLAMA, "tie_word_embeddings": True},
    "mixtral": {**LLAMA, "num_local_experts": 4, "sliding_window": 100},
    "gpt2": {"vocab_size": 50, "n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 40},
    "olmo_hybrid": {**LLAMA, "pad_token_id": None},
    "mamba2": {**SIZES, "num_heads": 6, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 32},
}


@pytest.fixture(scope="module")
def written_by_transformers(factory):
    def write(model_type):
        config = transformers.AutoConfig.for_model(model_type, **FAMILIES[model_type])
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
        model.save_pretrained(folder := factory.path())
        return folder

    return write


@pytest.fixture(params=["whole", "offloaded"])
def loading(request, monkeypatch):
    if request.param == "offloaded":
        monkeypatch.setattr(against_transformers, "WHOLE_MODEL_BYTES", 0)
        monkeypatch.setattr(forward, "CHUNK_VALUES", 6000)
    return request.param


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_stock_checkpoint_is_checked_by_itself(written_by_transformers, loading, model_type):
    report = blockport.verify(written_by_transformers(model_type))
    check = report.checks["independent"]
    assert (check.status, report.checks["logits"].status, report.verified) == ("passed", "skipped", True), check.detail
    assert len(check.blocks) >= 2
    assert ("a layer at a time" in check.detail) == (loading == "offloaded")
    assert report.environment.versions["transformers"] == transformers.__version__


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_stock_output_is_checked_by_itself(factory, dtype):
    block = {"mixer": ATTENTION, "mlp": MLP, "normalization": RMS, "residual_scale": 0.3}
    head = {"normalization": {**RMS, "zero_centered": True}, "logits_scale_factor": 0.7}
    source = factory.make({"a": block}, num_blocks=2, head=head, add_linear_biases=False)
    checks = factory.convert(source, "hf:llama", dtype=dtype).checks
    assert [check.status for check in checks.values()] == ["passed"] * 3
    assert "the output" in checks["independent"].detail


@pytest.mark.parametrize(
    ("name", "block", "sublayer"),
    [
        ("decoder.1.mlp.layer_1.weight", 1, "block"),
        ("embeddings.word_embeddings_weight", None, "embeddings"),
        ("head.output_weights", None, "head"),
    ],
)
def test_a_mistake_of_our_reader_is_caught(written_by_transformers, loading, monkeypatch, name, block, sublayer):
    """Reading twice cannot see it."""
    folder = written_by_transformers("mixtral" if block is None else "llama")
    checkpoint = read_checkpoint(folder)
    tensor = checkpoint.tensors[name]
    wrong = checkpoint.replace(tensors={**checkpoint.tensors, name: tensor.take(range(tensor.shape[0])[::-1])})
    monkeypatch.setattr("blockport.converters.operations.verification.read_checkpoint", lambda *_, **__: wrong)
    checks = blockport.verify(folder, folder).checks
    assert (checks["logits"].status, checks["independent"].status) == ("passed", "failed")
    assert (checks["independent"].first_block, checks["independent"].sublayer) == (block, sublayer)


def test_a_tensor_that_transformers_misses_fails(written_by_transformers, loading, monkeypatch, tmp_path):
    folder, name = written_by_transformers("llama"), "model.layers.1.input_layernorm.weight"
    checkpoint, tensors = read_checkpoint(folder), load_file(folder / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    tensors["misspelt"] = tensors.pop(name)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    stored = {"misspelt" if key == name else key: tensor for key, tensor in checkpoint.stored.items()}
    monkeypatch.setattr(
        "blockport.converters.operations.verification.read_checkpoint",
        lambda *_, **__: checkpoint.replace(folder=as_source(tmp_path), stored=stored),
    )
    check = blockport.verify(folder).checks["independent"]
    assert (check.status, set(check.tensors)) == ("failed", {name, "misspelt"})


def test_only_a_source_may_be_one_that_transformers_cannot_load(factory, written_by_transformers):
    source = written_by_transformers("llama")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({**config, "attention_bias": None}))
    report = factory.convert(source, "hf")
    assert report.checks["independent"].status == "passed"
    assert "cannot load the source" in report.checks["independent"].detail
    assert blockport.verify(source).checks["independent"].status == "failed"
    assert blockport.verify(report.destination, source).checks["independent"].status == "failed"


def test_without_transformers_it_is_skipped(written_by_transformers, monkeypatch):
    monkeypatch.setattr(against_transformers, "find_spec", lambda _: None)
    report = blockport.verify(written_by_transformers("llama"))
    assert (report.checks["independent"].status, report.verified) == ("skipped", False)


def test_an_error_of_the_caller_is_not_blamed_on_the_checkpoint(written_by_transformers):
    def cancel(_stage, done, _total):
        if done == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        blockport.verify(written_by_transformers("llama"), progress=cancel)


def test_real_text_is_used_when_there_is_a_tokenizer(factory):
    source = factory.make({"a": {"mixer": ATTENTION}})
    assert "text" not in blockport.verify(source, source, full_run=True).checks["logits"].inputs
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "the": 1, "harbour": 2, "and": 5000}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(source)
    assert "64 tokens of text" in blockport.verify(source, source, full_run=True).checks["logits"].inputs
    (source / "tokenizer.json").write_text(json.dumps({"damaged": True}))
    check = blockport.verify(source, source, full_run=True).checks["logits"]
    assert check.status == "passed"
    assert "Real text" in check.not_exercised[0]
