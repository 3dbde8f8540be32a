"""Load each export in a folder with transformers 4.57, save it again, and print how far its logits are off."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

# Builds of these packages that suit transformers 5 break the Mamba imports of version 4.
sys.modules.update(dict.fromkeys(["kernels", "mamba_ssm", "causal_conv1d"]))

import transformers  # noqa: E402

assert transformers.__version__.startswith("4.57."), transformers.__version__
torch.set_num_threads(1)
errors = {}
for path in sorted(Path(sys.argv[1]).glob("*.safetensors")):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(path.with_suffix(""), output_loading_info=True)
    assert not any(loading.values()), (path, loading)
    expected = load_file(path)
    with torch.no_grad():
        errors[path.stem] = float((model(expected["input_ids"]).logits - expected["logits"]).abs().max())
    model.save_pretrained(path.with_suffix(".saved"))
print(json.dumps(errors))
