"""Usage: fsdp_save.py MODEL OUTPUT RANK. Two such processes save a model and its optimizer with FSDP2."""

import sys

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    source, output, rank = sys.argv[1:]
    torch.distributed.init_process_group("gloo", init_method=f"file://{output}.group", rank=int(rank), world_size=2)
    model, mesh = AutoModelForCausalLM.from_pretrained(source), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=output)
    torch.distributed.destroy_process_group()
