"""Two real models, which are downloaded."""

import subprocess
import sys

import pytest
import torch
import transformers

import blockport
from blockport.converters.formats.reading import read_checkpoint
from support.hub_models import assert_same_bits, config_of, weights_of

PROMPT = "The three primary colours are"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_to_fast_llm_and_back_with_the_same_weights_and_text(name, provided, tmp_path):
    provided("BLOCKPORT_DOWNLOADS", "to 1 to download two small models from huggingface.co")
    report = blockport.convert(f"hf://{name}", tmp_path / "fast", to="fast-llm")
    blockport.convert(tmp_path / "fast", tmp_path / "back", to="hf")
    original, dropped = read_checkpoint(f"hf://{name}").folder.local, {item.name for item in report.dropped}
    assert_same_bits(
        {key.removeprefix("transformer."): tensor for key, tensor in weights_of(tmp_path / "back").items()},
        {key: tensor for key, tensor in weights_of(original).items() if key not in dropped},
    )
    assert all(key.endswith(".attn.bias") for key in dropped if key.startswith(("h.", "model.")))
    before, after = config_of(original), config_of(tmp_path / "back")
    assert {key for key in before if before[key] not in (None, after.get(key))} <= {"transformers_version"}

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=16, do_sample=False)[0]
    command = [sys.executable, "-m", "blockport", "generate", tmp_path / "fast", PROMPT, "--max-new-tokens", "16"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert text == tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False) + "\n"
