"""This module turns the `batch` section, which counts sequences over all GPUs, into 0.4's tokens per micro-batch."""

import math
from dataclasses import dataclass, replace
from typing import Self

from blockport.converters.core.draft import Draft
from blockport.converters.core.option_names import option
from blockport.converters.operations.migration.training.config import TrainingConfig
from blockport.errors import UsageError

_DEPTH, _BREADTH = "depth_first_micro_batches", "breadth_first_micro_batches"
_SEQUENCE_LENGTH = 2048
_PARALLELISM = ("tensor_parallel", "pipeline_parallel", "sequence_data_parallel")


@dataclass(frozen=True)
class _Stated:
    """These are the counts that the old config gave. The old code derived the others."""

    sequences: int | None
    micro: int | None
    depth: int | None
    breadth: int | None
    pipelined: bool
    gpus_per_replica: int
    """This many GPUs work on one micro-batch together."""

    @classmethod
    def read(cls, batch: Draft, distributed: Draft) -> Self:
        keys = ("batch_size", "micro_batch_size", _DEPTH, _BREADTH)
        sequences, micro, depth, breadth = (_optional_count(batch, key) for key in keys)
        tensor, pipeline, sequence = (distributed.count(key, 1) for key in _PARALLELISM)
        return cls(sequences, micro, depth, breadth, pipeline > 1, tensor * pipeline * sequence)

    def on(self, gpus: int) -> "_Step | None":
        """Derive the other counts as the old code did, or return None where it refused this number of GPUs."""
        replicas, spare = divmod(gpus, self.gpus_per_replica)
        if spare:
            return None
        micro, depth, breadth = self.micro or 1, self.depth or 1, self.breadth or 1
        if self.sequences:
            factor, rest = divmod(self.sequences, replicas * micro * depth * breadth)
            if rest:
                return None
            if self.micro is None:
                micro = factor
            elif self.breadth is None and (self.depth or self.pipelined):
                breadth = factor
            elif self.depth is None:
                depth = factor
            elif factor > 1:
                return None
        return None if self.pipelined and depth > 1 else _Step(replicas, micro, depth, breadth)


@dataclass(frozen=True)
class _Step:
    replicas: int
    micro: int
    depth: int
    breadth: int

    @property
    def sequences(self) -> int:
        return self.replicas * self.micro * self.depth * self.breadth


def migrate_batch(config: TrainingConfig, gpus: int | None, inherited: Draft) -> tuple[int, int] | None:
    """Move the batch's size to `data` and `schedule`, and return the GPUs and the tokens per step if they are known.

    `inherited` holds the `distributed` settings that the config takes from its pretrained model.
    """
    settings = config.settings
    batch, distributed = settings.section("batch"), inherited.copy()
    distributed.merge(settings.copy().section("model.distributed"))
    stated, recorded = _Stated.read(batch, distributed), _optional_count(distributed, "world_size")
    length = _sequence_length(settings)
    splits, rest = divmod(length, batch.count("micro_sequence_length", length))
    if rest:
        raise batch.refuse("micro_sequence_length", f"it does not divide the sequence length of {length}")

    count = gpus or recorded
    if count is None and stated.sequences:
        _leave(config)
        return None
    if recorded and count != recorded:
        stated = _resized(stated, recorded, count or recorded, batch)
    step = stated.on(count or stated.gpus_per_replica)
    if step is None:
        problem, remedy = _explain(stated, count or stated.gpus_per_replica)
        if gpus:
            raise UsageError(f"{config.log.name}: {problem}. {remedy}.")
        raise batch.refuse("batch_size", problem, remedy)

    _write(settings, stated, step, length, count)
    if splits > 1 or batch.get("micro_sequence_length"):
        reason = f"{length} / {length // splits} tokens. 0.4 now splits the whole packed micro-batch."
        settings.set("schedule.micro_batch_splits", splits, reason, batch.sources("micro_sequence_length"))
    if (ignored := batch.get("sequential_micro_batches")) not in (None, step.depth * step.breadth):
        config.log.warn(
            f"batch.sequential_micro_batches: {ignored} is dropped. The old code overwrote it, so it had no effect. "
            f"Each step has {step.depth * step.breadth} of them in a row."
        )
    batch.drop("sequential_micro_batches", "It was always derived from the other counts.")
    batch.drop(
        ["batch_size", "micro_batch_size", "sequence_length", "micro_sequence_length", _DEPTH, _BREADTH], "Unset."
    )
    _migrate_launch(settings, count)
    if count is None:
        config.log.note("The batch is stated per GPU, so tokens per step stay the same on the same number of GPUs.")
        return None
    config.log.note(
        f"Launch this config on {count} GPU{'s' * (count > 1)}, which gives {step.sequences * length:,} tokens per "
        "step as before. 0.4 has no global batch size, so another number of GPUs changes that figure."
    )
    return count, step.sequences * length


def _optional_count(section: Draft, key: str) -> int | None:
    return None if section.get(key) is None else section.count(key, 1)


def _sequence_length(settings: Draft) -> int:
    if "batch.sequence_length" not in settings or settings.get("batch.sequence_length") is not None:
        return settings.count("batch.sequence_length", _SEQUENCE_LENGTH)
    # The old code took a null to mean the size of the model's table of positions.
    positions = "model.base_model.embeddings.num_position_embeddings"
    if positions not in settings:
        raise settings.refuse("batch.sequence_length", "a null took the length from the model", "Give the number")
    return settings.count(positions, _SEQUENCE_LENGTH)


def _leave(config: TrainingConfig) -> None:
    for key in config.settings.section("batch"):
        config.to_do[f"batch.{key}"] = f"It moves with batch.batch_size, once you pass {option('gpus')}."
    config.to_do["batch.batch_size"] = (
        "0.4 has no global batch size, so keeping the tokens per step takes the number of GPUs. "
        f"Pass {option('gpus')} with that number."
    )


def _resized(stated: _Stated, old_gpus: int, gpus: int, batch: Draft) -> _Stated:
    """State the batch that the run had on `old_gpus` in a way that holds on `gpus`, with no larger micro-batch."""
    if (step := stated.on(old_gpus)) is None:
        raise batch.refuse("batch_size", _explain(stated, old_gpus)[0], "Correct it, or remove distributed.world_size")
    per_replica = step.sequences * stated.gpus_per_replica // gpus
    return replace(stated, sequences=step.sequences, micro=math.gcd(step.micro, per_replica), depth=None, breadth=None)


def _explain(stated: _Stated, gpus: int) -> tuple[str, str]:
    """Return why the batch does not fit this number of GPUs, and what to do."""
    if stated.pipelined and (stated.depth or 1) > 1:
        return f"pipeline parallelism cannot run with {_DEPTH} above 1", f"Use {_BREADTH} instead"
    if gpus % stated.gpus_per_replica:
        problem = f"tensor, pipeline and sequence parallelism take {stated.gpus_per_replica} GPUs at a time"
        problem += f", which does not divide {gpus}"
    else:
        counts = {"micro_batch_size": stated.micro, _DEPTH: stated.depth, _BREADTH: stated.breadth}
        given = ", ".join(f"{key} {value}" for key, value in counts.items() if value)
        problem = f"batch_size {stated.sequences} cannot be divided evenly over {gpus} GPUs"
        problem += f" with {given}" * bool(given)
    options = (replicas * stated.gpus_per_replica for replicas in range(1, 4097))
    fitting = sorted(sorted(filter(stated.on, options), key=lambda each: abs(each - gpus))[:6])
    if not fitting:
        return problem, "No number of GPUs fits, so correct the batch section"
    numbers = ", ".join(map(str, fitting))
    return problem, f"Pass {option('gpus')} with a number that fits ({numbers}), or change the batch section"


def _write(settings: Draft, stated: _Stated, step: _Step, length: int, gpus: int | None) -> None:
    batch, tokens = settings.section("batch"), step.micro * length
    origin = "micro_batch_size" if batch.get("micro_batch_size") else "batch_size" if stated.sequences else None
    settings.set(
        "data.micro_batch_size",
        tokens,
        f"It now counts tokens: {step.micro} x {length} per sequence.",
        batch.sources(origin or "sequence_length"),
    )
    reason = "No document grows longer than the old sequences were."
    settings.set("data.maximum_document_length", length, reason, batch.sources("sequence_length"))

    counts = {_DEPTH: step.depth, _BREADTH: step.breadth}
    accumulating = _BREADTH if stated.pipelined or (step.depth == 1 and step.breadth > 1) else _DEPTH
    for key, value in counts.items():
        if key == accumulating and stated.sequences:
            shared = f" ({gpus} GPUs / {stated.gpus_per_replica} per model copy)" * (stated.gpus_per_replica > 1)
            reason = (
                f"Before: {step.sequences} sequences x {length} = {step.sequences * length:,} tokens per step. "
                f"Now: {tokens} tokens x {step.depth * step.breadth} micro-batches x {step.replicas} data-parallel "
                f"ranks{shared} = {tokens * step.depth * step.breadth * step.replicas:,}."
            )
            settings.set(f"schedule.{key}", value, reason, batch.sources("batch_size", key))
        elif value > 1 or batch.get(key):
            settings.set(f"schedule.{key}", value, None, batch.sources(key) or batch.sources("batch_size"))


def _migrate_launch(settings: Draft, gpus: int | None) -> None:
    """Remove what the copy of a config in an experiment folder records about the process that wrote it."""
    settings.drop("model.distributed.rank", "Every process would take this rank. The launcher sets it.")
    settings.drop("model.distributed.local_world_size", "The launcher sets it.")
    if settings.get("model.distributed.world_size", gpus) != gpus:
        settings.set("model.distributed.world_size", gpus, "The batch is now laid out for this number of GPUs.")
