"""This module works out every layout that could have written some flat shards, and reads them if one remains."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from itertools import chain, product

from blockport.converters.containers.base import Contents
from blockport.converters.containers.registry import read_container
from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.option_names import option
from blockport.converters.core.table import file_of
from blockport.converters.formats.fast_llm.config_reading.read_config import Reading, read_config
from blockport.converters.formats.fast_llm.distributed.assembly import named_tensors
from blockport.converters.formats.fast_llm.distributed.layout import IndivisibleError, Layout, Parallelism, make_layout
from blockport.converters.formats.fast_llm.distributed.revisions import (
    Revision,
    Rules,
    possible_mixer_orders,
    possible_revisions,
)
from blockport.converters.formats.fast_llm.edits import warn_of_edits
from blockport.converters.formats.fast_llm.metadata import (
    WEIGHTS,
    Metadata,
    header_document,
    is_metadata,
    parse_metadata,
)
from blockport.converters.formats.fast_llm.tensors import FastLLMTable
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.io.files import ONE_SAVE
from blockport.converters.io.source import Source
from blockport.converters.tensors.dtypes import WEIGHT_TYPES
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import AmbiguousCheckpointError, CheckpointError, ConfigError
from blockport.model.config.initialization import ONES

Shards = dict[str, list[LazyTensor]]
"""For each shard, this lists the flat tensor of each rank."""

_STACKED = "state_shard"
_MIXER_ORDER = "mixer_order"


@dataclass
class _Candidate:
    reading: Reading
    layout: Layout
    weights: Weights
    revisions: list[Revision] = field(default_factory=list)

    @property
    def days(self) -> tuple[date, date]:
        provenance = self.reading.provenance
        return max(self.revisions[0].days[0], provenance.earliest), min(self.revisions[-1].days[1], provenance.latest)

    def covers(self, day: date) -> bool:
        return any(revision.days[0] <= day <= revision.days[1] for revision in self.revisions)

    def __str__(self) -> str:
        first, last = self.days
        since = "" if first == eras.FIRST_COMMIT else f" from {first}"
        code = (
            f"code of {first}" if first == last else f"code{since}" + (" on" if last == date.max else f" up to {last}")
        )
        order = self.layout.table.spelling.mixer_order
        return f"{code} with the mixers in the order {', '.join(order)}" if order else code


def read_shards(
    folder: Source, metadata: Metadata, code_date: date | None
) -> tuple[Reading, FastLLMTable, dict[str, Weights], list[str]]:
    """Return the config, the table of its tensors, these tensors for each shard, and the files used."""
    files = [f"rank_{rank}.safetensors" for rank in range(Parallelism.of(metadata, True).world)]
    if missing := [rank for rank, name in enumerate(files) if not (folder / name).is_file()]:
        listed = ", ".join(map(str, missing[:10])) + (" and more" if len(missing) > 10 else "")
        raise CheckpointError(
            f"{folder / files[missing[0]]}: expected {len(files)} rank files, but rank {listed} is missing. "
            "Each rank holds a part of the weights, and may have saved it on its own node. "
            "Gather all rank files in this folder, or use another step."
        )
    shards, stacked = _open_ranks(folder, files, metadata)

    candidates: list[_Candidate] = []
    misfits: list[str] = []
    for reading in _readings(metadata, code_date, stacked):
        for revision, layout in _layouts(reading, metadata, shards, misfits):
            weights = named_tensors(layout, WEIGHTS, shards[WEIGHTS])
            same = [
                each for each in candidates if each.reading is reading and _outline(each.layout) == _outline(layout)
            ]
            if not same:
                candidates.append(_Candidate(reading, layout, weights))
            (same or candidates)[-1].revisions.append(revision)
    if not candidates:
        raise CheckpointError(f"{misfits[-1]} {ONE_SAVE}")

    chosen = _choose(candidates, metadata.name, code_date)
    first = folder / files[0]
    warn_of_edits(metadata, read_container(first).metadata, first, chosen.reading.trace.log)
    moments = {shard: named_tensors(chosen.layout, shard, ranks) for shard, ranks in shards.items() if shard != WEIGHTS}
    return chosen.reading, chosen.layout.table, {WEIGHTS: chosen.weights, **moments}, files


def _open_ranks(folder: Source, files: list[str], metadata: Metadata) -> tuple[Shards, bool]:
    """Until March 2025 a file held one tensor with a row for each shard."""
    shards: Shards = {shard: [] for shard in metadata.shards}
    stacked = False
    for rank, name in enumerate(files):
        header = read_container(folder / name)
        _require_sibling(header, folder / name, rank, metadata)
        tensors = header.tensors
        if stacked := tensors.keys() == {_STACKED} and tensors[_STACKED].shape[:-1] == (len(shards),):
            rows = tensors[_STACKED].split([1] * len(shards))
            tensors = {f"{shard}_shard": row.reshape(row.shape[1:]) for shard, row in zip(shards, rows, strict=True)}
        found = {key: (len(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
        dtype = shards[WEIGHTS][0].dtype if rank else next(iter(found.values()), (0, None))[1]
        if found != {f"{shard}_shard": (1, dtype) for shard in shards} or dtype not in WEIGHT_TYPES.values():
            described = ", ".join(f"{key} {list(each.shape)} of {each.dtype}" for key, each in header.tensors.items())
            raise CheckpointError(
                f"{folder / name}: expected a flat tensor of one floating-point type for each of "
                f"{', '.join(shards)}, found {described or 'none':.300}. {ONE_SAVE}"
            )
        for shard, ranks in shards.items():
            ranks.append(tensors[f"{shard}_shard"])
    return shards, stacked


def _require_sibling(header: Contents, path: Source, rank: int, metadata: Metadata) -> None:
    """Files of other ranks or steps have the same size, so only the copy of the metadata in each can tell."""
    document = header_document(header.metadata, path)
    if not is_metadata(document):
        return
    own = parse_metadata(document, path)
    expected = {"rank": rank, "step": metadata.free_form.get("completed_steps")}
    found = {"rank": own.distributed.get("rank"), "step": own.free_form.get("completed_steps")}
    for key in expected:
        if None not in (expected[key], found[key]) and expected[key] != found[key]:
            raise CheckpointError(
                f"{path}: expected the shard of {key} {expected[key]}, found that of {key} {found[key]}. {ONE_SAVE}"
            )


def _readings(metadata: Metadata, code_date: date | None, stacked: bool) -> list[Reading]:
    """Read the config once, or in two ways where only the shards' length can say which mixer a name means."""

    def provenance(**limits: date) -> Provenance:
        made = metadata.provenance(code_date, **limits)
        made.until(eras.FROZEN_GROUPS + eras.DAY) if stacked else made.since(eras.FROZEN_GROUPS + eras.DAY)
        return made

    first = provenance()
    try:
        return [read_config(metadata.base_model, first, ConversionLog(metadata.name))]
    except AmbiguousCheckpointError:
        change = first.undecided
        if change is None or change not in (eras.ONE_SSM_KIND, eras.MAMBA_1_REMOVED):
            raise
    readings, errors = [], []
    for limits in ({"latest": change - eras.DAY}, {"earliest": change}):
        try:
            readings.append(read_config(metadata.base_model, provenance(**limits), ConversionLog(metadata.name)))
        except ConfigError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    return readings


def _layouts(
    reading: Reading, metadata: Metadata, shards: Shards, misfits: list[str]
) -> Iterator[tuple[Revision, Layout]]:
    """Yield the layouts that give every shard its length. Why each other one does not is added to `misfits`."""
    peft = reading.extras.copy().section("peft")
    if peft.get("type") == "lora" and not reading.provenance.legacy:
        raise CheckpointError(
            f"{metadata.name}: from 0.3 on, Fast-LLM's LoRA layers cannot run, so this is not a trained model. "
            "Convert the model that the run started from."
        )
    parallelism = Parallelism.of(metadata, reading.extras.typed("embeddings.vocab_parallel", bool, True))
    misfits.append(f"{metadata.name}: expected keys and shards of one era of Fast-LLM, found a mixture.")
    config, provenance = reading.config, reading.provenance
    orders = _stated_mixer_order(metadata, provenance) or possible_mixer_orders(config, provenance)
    revisions = [Revision.DECAY_REORDERED] if metadata.own_shards else possible_revisions(provenance)
    for revision, mixer_order in product(revisions, orders):
        try:
            layout = make_layout(config, Rules(revision, config, provenance, peft, mixer_order), parallelism)
        except IndivisibleError as error:
            misfits.append(f"{metadata.name}: {error}.")
            continue
        if misfit := _misfit(layout, shards):
            misfits.append(misfit)
        else:
            yield revision, layout


def _stated_mixer_order(metadata: Metadata, provenance: Provenance) -> list[tuple[str, ...]]:
    """Fast-LLM ignores what people add under `metadata`, so that is where they can state the order."""
    stated, names = metadata.free_form.get(_MIXER_ORDER), sorted(set(chain(*provenance.mixer_names)))
    if stated is None or provenance.era == "0.4":
        return []
    if not isinstance(stated, list) or sorted(map(str, stated)) != names:
        raise CheckpointError(
            f"{metadata.name}: expected {_MIXER_ORDER} to list {', '.join(names)}, found {stated!r:.80}. "
            "List each of them once, in the order of the training config."
        )
    return [tuple(map(str, stated))]


def _misfit(layout: Layout, shards: Shards) -> str | None:
    parallelism = layout.parallelism
    for shard, ranks in shards.items():
        for pipeline in range(parallelism.pipeline):
            size = layout.shard_size(pipeline, frozen=shard == WEIGHTS)
            for tensor, data in product(range(parallelism.tensor), range(parallelism.data)):
                found = ranks[parallelism.rank(tensor, data, pipeline)]
                if found.size != size:
                    return (
                        f"{file_of(found, shard)}: expected {size:,} values in {shard}_shard, as the config implies, "
                        f"found {found.size:,}."
                    )
    return None


def _outline(layout: Layout) -> list[object]:
    """Equal outlines give every native tensor the same bytes."""
    members = ((group, member) for stage in layout.stages for group in stage.groups for member in group.members)
    return [
        (member.parameter.native.replace(".in_proj.x.", ".in_proj.z."), member.shape, member.split, group.frozen)
        for group, member in members
    ]


def _choose(candidates: list[_Candidate], name: str, code_date: date | None) -> _Candidate:
    if len(candidates) == 1:
        return candidates[0]
    # This import brings in NumPy, which would slow down every start.
    from blockport.converters.formats.fast_llm.distributed.plausibility import find_objections

    objections = find_objections([each.weights for each in candidates], [_norm_weights(each) for each in candidates])
    against = {id(each): found for each, found in zip(candidates, objections, strict=True)}
    listing = "; ".join(f"{each}: {against[id(each)]}" for each in candidates)
    fewest = min(objections, key=len)

    other_date = f"Give {option('code_date')} a date of one of these, or leave it out."
    dated = [each for each in candidates if code_date is None or each.covers(code_date)]
    if not dated:
        raise CheckpointError(
            f"{name}: code of {code_date} cannot have written these files. The candidates are {listing}. {other_date}"
        )
    standing = [each for each in dated if not against[id(each)].outweigh(fewest)]
    if not standing:
        raise CheckpointError(
            f"{name}: the stored values contradict {option('code_date')} {code_date}, which would scramble the "
            f"tensors. The candidates are {listing}. {other_date}"
        )
    if len(standing) > 1:
        remedies = []
        if code_date is None and len({tuple(each.revisions) for each in standing}) > 1:
            remedies.append(f"Pass {option('code_date')} with the date of the Fast-LLM commit that wrote them. ")
        if len({each.layout.table.spelling.mixer_order for each in standing}) > 1:
            remedies.append(
                f"Under `metadata` in that file, add `{_MIXER_ORDER}`: the names of the stochastic mixer's parts, "
                "in the order of the training config. "
            )
        advice = (
            "".join(remedies).strip() or "Export the model with the Fast-LLM that wrote it, and convert the export."
        )
        raise AmbiguousCheckpointError(
            f"{name}: Fast-LLM has ordered these shards in several ways under the same metadata, and the values do not "
            f"single one out. The candidates are {listing}. {advice}"
        )
    (chosen,) = standing
    log = chosen.reading.trace.log
    why = "The stored values single out" if code_date is None else f"{option('code_date')} chose"
    log.note(f"{why} the shard layout of {chosen}. What the values say of each candidate: {listing}.")
    return chosen


def _norm_weights(candidate: _Candidate) -> list[str]:
    """Name the norm weights that start at one. Those of a zero-centred norm may have either sign."""
    specs = candidate.reading.config.tensors()
    parameters = candidate.layout.table.parameters
    return [each.stored for each in parameters if each.is_norm and specs[each.native].initialization == ONES]
