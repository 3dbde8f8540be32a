"""This module tells from a plan what its verification will have to run, and whether that will fit in memory."""

from importlib.util import find_spec

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.formats import native
from blockport.converters.io.memory import available_memory
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.plan import Plan, make_plan
from blockport.converters.parity.bytes_first import has_transformers, torch_is_missing
from blockport.converters.parity.comparison.identity import Pairing, pair_parts, same_frame
from blockport.converters.parity.execution.memory import what_does_not_fit
from blockport.converters.parity.execution.parts import Sublayer, every_sublayer
from blockport.converters.tensors.dtypes import WEIGHT_TYPES
from blockport.errors import require_torch


def _to_run(source: Checkpoint, plan: Plan, options: ConvertOptions) -> list[Pairing]:
    output = plan.output.checkpoint
    if options.dtype:
        dtype = WEIGHT_TYPES[options.dtype]
        output = output.replace(tensors={name: tensor.cast(dtype) for name, tensor in output.tensors.items()})
    pairings = pair_parts(source, output)
    if options.full_run or not same_frame(source, output, pairings):
        return pairings
    return [
        each
        for each in pairings
        if not each.may_be_identical or any(old.cast(new.dtype) != new for old, new in each.unchanged.values())
    ]


def bytes_suffice(source: Checkpoint, options: ConvertOptions) -> bool:
    """Tell whether this conversion can be verified without running any part of the model."""
    return not _to_run(source, make_plan(source, options), options)


def require_torch_if_needed(source: Checkpoint, plan: Plan, options: ConvertOptions) -> None:
    if not find_spec("torch") and (to_run := _to_run(source, plan, options)):
        require_torch(f"This conversion changes {to_run[0].location}, so verifying it")


def forecast(source: Checkpoint, plan: Plan, options: ConvertOptions, outside_code: bool) -> str:
    """Say what the `logits` check would do, and put a warning in the plan for each check that could not be made."""
    output, to_run = plan.output.checkpoint, _to_run(source, plan, options)
    writes_stock = "config.json" in plan.files.documents and native.SHIM_FILE not in plan.files.documents
    stock = [source] * source.stock + [output] * writes_stock if has_transformers() else []
    if (to_run or outside_code) and (missing := torch_is_missing("Verifying this conversion")):
        output.log.warn(missing)
    elif to_run or outside_code or stock:
        device, free = options.device, _free_memory(options.device)
        obstacles = {
            "logits check": what_does_not_fit((part for each in to_run for part in each.sublayers), device, free),
            "comparison with other code": what_does_not_fit(_whole([source, output] * outside_code), device, free),
            "comparison with transformers": what_does_not_fit(_whole(stock), device, free, copies=2),
        }
        for check, obstacle in obstacles.items():
            if obstacle:
                output.log.warn(f"The {check} would be skipped. {obstacle}")
    if not to_run:
        return "This check would only compare bytes, and run nothing."
    more = f" and {len(to_run) - 1} more of the model's parts" if len(to_run) > 1 else ""
    return f"This check would run {to_run[0].location}{more}."


def _whole(checkpoints: list[Checkpoint]) -> list[Sublayer]:
    return [sublayer for each in checkpoints for sublayer in every_sublayer(each)]


def _free_memory(device: str) -> int:
    if device == "cpu":
        return available_memory()
    from blockport.converters.parity.execution.session import free_memory
    from blockport.converters.runtime.weights import find_device

    return free_memory(find_device(device))
