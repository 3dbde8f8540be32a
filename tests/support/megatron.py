"""Checkpoints written by Megatron-LM, and ways to change the settings that they store."""

import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

import blockport
from support.checkpoints import FIXTURES, ROOT

OWN = ROOT / "tests" / "fixtures-megatron"
ITERATION = "iter_0000007"


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def checkpoint(self):
        return self.folder / "checkpoint"

    @property
    def expected(self):
        return self.folder / "expected.safetensors"

    def copy(self, destination):
        """Returns the copy of the run's folder."""
        return Path(shutil.copytree(self.checkpoint, destination))

    def __str__(self):
        return self.folder.name


GPT, HYBRID = Run(OWN / "gpt-layernorm1p-tp2"), Run(OWN / "hybrid-bf16-dp2-optimizer")
LEGACY = Run(OWN / "hybrid-tp2-legacy-torch")


def runs():
    """Every fixture at hand."""
    places = (OWN, ROOT.parent / "shared" / OWN.name, FIXTURES.parent / OWN.name)
    return list(
        {path.parent.name: Run(path.parent) for place in places for path in place.glob("*/about.json")}.values()
    )


def error_of(checkpoint, expected):
    recorded = load_file(expected)
    with torch.no_grad():
        return (blockport.load(checkpoint)(recorded["input_ids"]) - recorded["logits"]).abs().max().item()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return (lambda *_: None) if module.startswith("megatron.") else super().find_class(module, name)


def rewrite(file, change=lambda saved: None, **args):
    """Save a rank's file or common.pt again with other `args`. Megatron's own enums become None."""
    module = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
    saved = torch.load(file, pickle_module=module, weights_only=False)
    vars(saved["args"]).update(args)
    change(saved)
    torch.save(saved, file)
