"""This module writes a folder that `from_pretrained` loads.

A family only proposes the keys that come nearest to the model. They are then read back, and must give the same
model, so a setting that a family knows nothing of is refused and never dropped.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from blockport.converters.containers.folder import INDEX_FILE, SINGLE_FILE, arrange_hub_layout, main_dtype
from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.draft import Draft, Leaf, Tree, cause_of
from blockport.converters.core.log import IMPLIED, ConversionLog
from blockport.converters.core.output import Files, Output, Shard, UnfitError
from blockport.converters.core.settings import keyless_architecture, training_sources
from blockport.converters.formats import native
from blockport.converters.formats.huggingface import adapt, caveats
from blockport.converters.formats.huggingface.caching import guard_cache
from blockport.converters.formats.huggingface.carried import CARRIED_KEY, Carried
from blockport.converters.formats.huggingface.compare import differences
from blockport.converters.formats.huggingface.families import READABLE, STOCK, WRITABLE, vision
from blockport.converters.formats.huggingface.idle import restore_aliases, restore_idle_keys
from blockport.converters.formats.huggingface.templates.family import Family, NoSuchBlockError, ScreenedError
from blockport.converters.formats.huggingface.templates.keys import parse_keys
from blockport.converters.formats.huggingface.templates.tensors import HubTable
from blockport.converters.formats.huggingface.vision.nesting import TEXT, nest
from blockport.converters.formats.huggingface.vision.processor import processor_files
from blockport.converters.io.documents import dump_json
from blockport.converters.rewrites.blocks import split_blocks
from blockport.converters.rewrites.sharing import untie
from blockport.errors import ConfigError

_ROUNDS = 3
_HEAD_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
"""These keys count extra prediction heads, whose tensors the reader leaves out."""


@dataclass(frozen=True)
class _Fitted:
    checkpoint: Checkpoint
    native: Draft
    keys: Draft
    governed: set[str]
    """These keys mean something to the family, so a carried setting must not supply them."""


class Writer:
    """A writer serves one checkpoint. It tries each family once, however many targets are asked about."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tried: dict[tuple[str, str], Output | UnfitError] = {}
        self._simplified: dict[bool, Checkpoint] = {}

    def _simple(self, family: Family) -> Checkpoint:
        centred = family.norm.get("zero_centered") is True
        if centred not in self._simplified:
            self._simplified[centred] = adapt.simplify(self._checkpoint.fork(), zero_centred=centred)
        return self._simplified[centred]

    def write(self, model_type: str | None) -> Output:
        """Write this type. Without one, write the simplest stock type that is exact, or else the native format."""
        if self._checkpoint.moments:
            raise UnfitError(["a Hugging Face folder holds no optimizer state"])
        refusals: dict[str, UnfitError] = {}
        families = self._candidates(model_type)
        for family in families:
            outcome = self._try(family)
            if isinstance(outcome, Output):
                limits = list(family.limits(outcome.checkpoint.config)) if family.hard_limits else []
                if not limits or len(families) == 1:
                    return outcome
                outcome = UnfitError(limits)
            refusals[family.model_type] = min(refusals.get(family.model_type, outcome), outcome, key=_distance)
        if model_type:
            raise refusals[model_type]
        return _fall_back(self._checkpoint.fork(), refusals)

    def _candidates(self, model_type: str | None) -> list[Family]:
        """List the families to try. The type that the model had before comes first."""
        families: Iterable[Family]
        if not self._checkpoint.config.vision_encoder:
            if model_type in vision.WRITABLE:
                raise UnfitError([f"it has no vision encoder, where {model_type} has one"])
            families = [WRITABLE[model_type]] if model_type else STOCK.values()
        else:
            families = vision.WRITABLE[model_type] if model_type else chain(*vision.STOCK.values())
        before = Carried.of(self._checkpoint).model_type
        return sorted(families, key=lambda family: family.name != before)

    def _try(self, family: Family) -> Output | UnfitError:
        if (key := (family.model_type, family.name)) not in self._tried:
            try:
                self._tried[key] = _output(family, _fit(family, self._simple(family)))
            except UnfitError as error:
                self._tried[key] = error
        return self._tried[key]


def _fall_back(checkpoint: Checkpoint, refusals: dict[str, UnfitError]) -> Output:
    nearest = sorted(refusals, key=lambda name: _distance(refusals[name]))[:3]
    checkpoint.log.warn(
        "No stock type is exact, so this is the native format, which transformers loads with trust_remote_code=True. "
        f"What blocks the nearest types: {'; '.join(f'{name}: {refusals[name].obstacles[0]}' for name in nearest)}."
    )
    caveats.warn_of_gaps(checkpoint)
    return native.write(checkpoint)


def _distance(error: UnfitError) -> tuple[int, int]:
    """A type that lacks a whole mixer is farther than one that lacks an MLP, and hybrids are nearest among those."""
    if isinstance(error, NoSuchBlockError):
        return 2 if error.of_mixer else 1, -min(error.choices, 2)
    return int(isinstance(error, ScreenedError)), len(error.obstacles)


def _fit(family: Family, checkpoint: Checkpoint) -> _Fitted:
    checkpoint = checkpoint.fork()
    if not checkpoint.config.layout:
        raise UnfitError([f"num_blocks is 0, where {family.name} needs a layer"])
    if family.one_part_blocks:
        checkpoint = split_blocks(checkpoint)
    if not family.ties:
        checkpoint = untie(checkpoint)
    family.kinds_of(checkpoint.config)  # Most families fail here, before the work of a draft.
    for _ in range(_ROUNDS):
        settings = checkpoint.draft()
        keys = family.write(checkpoint.config, settings)
        again = parse_keys(keys.plain(), f"as {family.model_type}")
        try:
            nearest, _ = family.read(again)
        except ConfigError as error:
            raise UnfitError([cause_of(error)]) from None
        found = differences(checkpoint.config, nearest)
        if not found or (closer := adapt.remove_differences(checkpoint, found)) is checkpoint:
            break
        checkpoint = closer
    if found:
        raise UnfitError([difference.against(family.model_type) for difference in found])
    if limits := list(family.limits(checkpoint.config)):
        # A model that already was of this type loses nothing by going back to it.
        if Carried.of(checkpoint).model_type != family.name or family.code:
            raise UnfitError(limits)
        checkpoint.log.warn(f"As in the source, {'; '.join(limits)}.")
    return _Fitted(checkpoint, settings, keys, {path.partition(".")[0] for path in again.asked})


def _output(family: Family, fitted: _Fitted) -> Output:
    checkpoint, keys = fitted.checkpoint, fitted.keys
    carried = Carried.of(checkpoint)
    label = carried.spelling if carried.model_type == family.name else None
    table = HubTable(checkpoint.config, min(family.spellings, key=lambda names: not label or names.label != label))
    if unplaced := table.unlinked():
        raise UnfitError([f"{family.model_type} has no place for {unplaced[0]}"])
    restore_idle_keys(family, keys, carried)
    guard_cache(family, checkpoint.config, keys)
    _complete(family, fitted)
    restore_aliases(family, keys, carried)
    processor = processor_files(checkpoint, fitted.native, keys, family.encoder.edge_key) if family.encoder else {}
    _trace_the_rest(family, fitted)
    for caveat in family.caveats(checkpoint.config):
        checkpoint.log.warn(caveat)
    if family.encoder:
        keys = nest(keys, family.encoder)
        kept = {name: file for name, file in checkpoint.side_files.items() if name not in processor}
        checkpoint = checkpoint.replace(side_files=kept)
    caveats.warn_of_gaps(checkpoint)
    caveats.warn_of_missing_code(family, checkpoint)
    foreign = {name: section for name, section in checkpoint.carried.items() if name != CARRIED_KEY}
    # Other formats' settings go in the header, since Fast-LLM refuses a config with a key that it does not know.
    metadata = {"format": "pt", **({native.MODEL_TYPE: json.dumps(foreign)} if foreign else {})}

    def arrange(tensors: Weights, max_bytes: int) -> Files:
        dtype = main_dtype(tensors)
        caveats.warn_of_rounding(checkpoint, tensors, dtype)
        caveats.warn_of_unaligned_experts(family, checkpoint, dtype)
        document = dict(sorted({**keys.plain(), "dtype": dtype, "torch_dtype": dtype}.items()))
        documents = {native.CONFIG_FILE: dump_json(document).encode(), **processor}
        files = arrange_hub_layout(tensors, max_bytes, documents)
        if len(files.shards) == 1:
            files = Files({SINGLE_FILE: Shard(tensors, metadata)}, documents)
        shards = {name: Shard(shard.tensors, metadata) for name, shard in files.shards.items()}
        return replace(files, shards=shards, reserved=(*files.reserved, SINGLE_FILE, INDEX_FILE))

    return Output(checkpoint, keys, table.export(checkpoint.tensors), arrange, mixed_types=False)


def _complete(family: Family, fitted: _Fitted) -> None:
    """Add the keys that do not describe the model. Unknown token ids are null, or the type would assume its own."""
    keys, carried = fitted.keys, Carried.of(fitted.checkpoint)
    others: dict[str, Any] = {
        **family.written,
        **{name: value for name, value in carried.settings.items() if name not in fitted.governed},
        **carried.token_ids,
        "model_type": family.name,
        "architectures": [family.architecture],
        **({"auto_map": dict(family.code)} if family.code else {}),
    }
    for name, value in others.items():
        if name not in keys.tree:
            keys.tree[name] = _with_origins(value, name, keys.log)
    for name in filter(keys.get, _HEAD_COUNTS):
        keys.set(name, 0, "The output has no tensors of extra prediction heads.")
    stretched = keys.get("rope_scaling.original_max_position_embeddings", 0) * keys.get("rope_scaling.factor", 0)
    context = carried.context_length or int(stretched) or family.context_length
    if context and family.context_key not in keys:
        before = READABLE.get(carried.model_type or "", family)
        stated = (
            {before.context_key, f"{TEXT}.{before.context_key}"} & keys.log.source.keys()
            if context == carried.context_length
            else ()
        )
        keys.set(family.context_key, context, None, stated)
    elif carried.context_length not in (None, needed := keys.get(family.context_key)):
        keys.log.warn(f"{family.context_key} stays {needed}, because the model's logits depend on it.")


def _with_origins(value: Any, path: str, log: ConversionLog) -> Tree | Leaf:
    """Let each value descend from the source's key of the same name, if it has one."""
    if isinstance(value, dict):
        return {key: _with_origins(child, f"{path}.{key}", log) for key, child in value.items()}
    return Leaf(value, tuple(name for name in (path, f"{TEXT}.{path}") if name in log.source)[-1:])


def _trace_the_rest(family: Family, fitted: _Fitted) -> None:
    """Account for the settings that became no key. Reading the keys back proved that the type implies them."""
    keys, log = fitted.keys, fitted.keys.log
    before = set(log.keyless)
    log.unpack("Hugging Face")
    log.drop(before - log.keyless.keys() - log.dropped.keys(), f"In {family.name} this key follows from the model.")
    training = training_sources(fitted.checkpoint.config, fitted.native)
    implied = tuple(keyless_architecture(fitted.native, keys, family.name, training))
    log.keep(implied, IMPLIED, f"{family.name} has no key for it: the type and its other keys decide it.")
