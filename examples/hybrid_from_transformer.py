"""Turn a trained transformer into a hybrid, and mend the damage with a brief LoRA fine-tuning, on the CPU.

    python examples/hybrid_from_transformer.py OUT [--source SRC] [--mixer kda] [--steps 12]

It needs transformers and peft. The text is the language reference that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import blockport
import blockport.transformers  # This lets transformers load native checkpoints.

LENGTH, HELD_OUT = 256, 6


def read_text(tokenizer):
    """Return rows of tokens to tune on, and rows from the end of the text, which are held out."""
    # The topics overlap, so each paragraph is taken once.
    paragraphs = dict.fromkeys(each for topic in sorted(topics) for each in topics[topic].split("\n\n"))
    tokens = tokenizer("\n\n".join(" ".join(each.split()) for each in paragraphs), verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    border = len(rows) * 4 // 5
    return rows[:border], rows[border + 1 :][:: len(rows) // (5 * HELD_OUT)][:HELD_OUT]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def loss(model, rows):
    return sum(model.eval()(input_ids=row, labels=row).loss.item() for row in rows.split(1)) / len(rows)


def tune(model, rows, steps):
    """Train an adapter on every linear layer, and merge it into the weights."""
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for row in rows[torch.randperm(len(rows))[:steps]].split(1):
        model(input_ids=row, labels=row).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.merge_and_unload()


def main(out, source, mixer, steps):
    """Yield the held-out loss at each stage. The tuned hybrids are left in `out`."""
    blockport.convert(source, out / "transformer", to="blockport")
    tokenizer = AutoTokenizer.from_pretrained(out / "transformer")
    training, held_out = read_text(tokenizer)
    yield "before the edit", loss(load(out / "transformer"), held_out)

    every_fourth = range(3, len(blockport.inspect(out / "transformer").layout), 4)
    for start in ("derived", "random"):
        blockport.edit(
            out / "transformer", out / start, replace=dict.fromkeys(every_fourth, mixer), derive=start == "derived"
        )
        model = load(out / start)
        yield f"{start} weights", loss(model, held_out)
        tune(model, training, steps).save_pretrained(out / f"{start}-tuned")
        tokenizer.save_pretrained(out / f"{start}-tuned")
        yield f"{start} weights, tuned", loss(load(out / f"{start}-tuned"), held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", default="hf://HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--mixer", default="kda", choices=["gdn", "kda", "mamba_2"])
    parser.add_argument("--steps", type=int, default=12)
    for stage, value in main(**vars(parser.parse_args())):
        print(f"{stage:24}{value:.3f}", flush=True)
