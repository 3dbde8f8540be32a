"""`diff` pairs the parts of two models as the parity checks do, and compares their settings and tensors."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import date

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import Progress, ReadOptions, StrPath
from blockport.converters.core.report import Stack
from blockport.converters.core.settings import SettingPath
from blockport.converters.formats.reading import ConfigArgument, config_document, read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.operations.diff import settings
from blockport.converters.operations.diff.distances import Distance
from blockport.converters.operations.diff.folds import fold_everything
from blockport.converters.operations.diff.report import SAME_VALUES, BlockDifference, DiffReport, SettingDifference
from blockport.converters.operations.diff.tensors import Match, Matches, compare, match_tensors, with_folds
from blockport.converters.parity.comparison.identity import Pairing, pair_parts
from blockport.converters.rewrites.blocks import name_parallel_mixers_by_type


@dataclass
class _Place:
    """This collects what is known of one pairing."""

    pairing: Pairing
    matches: Matches
    inert: bool
    folded: set[SettingPath] = field(default_factory=set)

    @property
    def is_embeddings(self) -> bool:
        return self.pairing.location.sublayer == "embeddings"


def diff(
    first: StrPath | Source,
    second: StrPath | Source,
    *,
    code_date: date | str | None = None,
    config: ConfigArgument = None,
    text_only: bool = False,
    progress: Progress | None = None,
) -> DiffReport:
    """List every setting and tensor that differs between two checkpoints of any formats. This needs no torch.

    The report's `differs` is false if they are one model stored in two ways. Only input that cannot be read raises.
    """
    options = ReadOptions.parse(code_date=code_date, source_config=config_document(config), text_only=text_only)
    return diff_checkpoints(read_checkpoint(first, options), read_checkpoint(second, options), progress)


def diff_checkpoints(first: Checkpoint, second: Checkpoint, progress: Progress | None = None) -> DiffReport:
    progress = progress or (lambda *_: None)
    first, second = map(name_parallel_mixers_by_type, (first, second))
    pairings = pair_parts(first, second)
    weights = [match_tensors(each) for each in pairings]
    compared = compare([*weights, *(_moments(first, second, each) for each in weights)], progress)
    places = [_Place(each, found, settings.is_inert(each)) for each, found in zip(pairings, compared, strict=False)]
    _allow_for_folds(first, second, places, progress)
    for place in (place for place in places if place.inert):
        place.matches = {key: replace(each, kind="inert", distance=None) for key, each in place.matches.items()}
    for file in {extent.file for each in (first, second) for one in each.stored.values() for extent in one.extents()}:
        file.require_unchanged()

    listed: dict[object, tuple[int | None, Match]] = {}
    for place, moments in zip(places, compared[len(places) :], strict=True):
        for match in (place.matches | ({} if place.inert else moments)).values():
            listed.setdefault((match.names, match.kind), (place.pairing.location.block, match))
    head = next(place for place in places if "output_weights" in place.matches).matches["output_weights"]
    found = [*settings.of_models(first, second, pairings, other_head=head.kind in ("changed", "shape"))]
    # A whole encoder that one side lacks is one difference, which `of_models` has named.
    both_see = first.config.vision_encoder and second.config.vision_encoder
    detailed = (place for place in places if both_see or place.pairing.location.stack == "decoder")
    found += (each for place in detailed for each in _settings(place))
    sides = ("first", first), ("second", second)
    tensors = [match.describe(block) for block, match in listed.values() if match.kind]
    return DiffReport(
        first=first.origin,
        second=second.origin,
        settings=settings.merge_blocks(found),
        tensors=tensors,
        tensor_counts=dict(Counter(each.kind for each in tensors)),
        blocks=list(_blocks(places)),
        compared=len({match.names for _, match in listed.values() if match.first and match.second}),
        notes=[
            f"Adam's moments were not compared, since only the {side} checkpoint has them."
            for side, each in sides
            if each.moments and not (first.moments and second.moments)
        ],
        warnings=[f"In the {side} checkpoint: {text}" for side, each in sides for text in each.log.warnings],
    )


def _moments(first: Checkpoint, second: Checkpoint, weights: Matches) -> Matches:
    matches = {}
    for moment in (each for each in first.moments if each in second.moments):
        for key, match in weights.items():
            mine, theirs = match.names
            if mine and theirs:
                tensors = first.moments[moment][mine], second.moments[moment][theirs]
                matches[f"{key}/{moment}"] = Match((f"{mine}/{moment}", f"{theirs}/{moment}"), *tensors, match.by_token)
    return matches


def _allow_for_folds(first: Checkpoint, second: Checkpoint, places: list[_Place], progress: Progress) -> None:
    """Where two parts are nearer with their settings folded in, keep that comparison.

    A fold changes neither part's function, so it can explain a difference away only if there is none.
    """
    paired = [place for place in places if place.pairing.first and place.pairing.second and not place.inert]
    before = [settings.architectural(place.pairing) for place in paired]
    if not any(before):
        return
    tied = first.config.tied_embedding_weight and second.config.tied_embedding_weight
    after = pair_parts(fold_everything(first, tied=tied), fold_everything(second, tied=tied))
    by_location = {each.location: each for each in after if each.first and each.second}
    embeddings_differ = next(each for place, each in zip(paired, before, strict=True) if place.is_embeddings)
    candidates = []
    for place, differing in zip(paired, before, strict=True):
        if (pairing := by_location.get(place.pairing.location)) and any(each.kind for each in place.matches.values()):
            gone = differing.keys() - settings.architectural(pairing).keys()
            # A tied head undoes the scale of the embeddings.
            if gone or (tied and place.pairing.location.block is None and embeddings_differ):
                candidates.append((place, gone, match_tensors(pairing)))
    remeasured = compare([matches for *_, matches in candidates], progress, folded=True)
    for (place, gone, _), matches in zip(candidates, remeasured, strict=True):
        if _error(matches) < _error(place.matches):
            place.matches, place.folded = with_folds(place.matches, matches), gone


def _error(matches: Matches) -> float:
    return sum(match.error for match in matches.values())


def _settings(place: _Place) -> Iterator[SettingDifference]:
    if place.inert or not (place.pairing.first and place.pairing.second):
        yield settings.of_unmatched(place.pairing, inert=place.inert)
        return
    lone = [each for key, each in place.matches.items() if key.endswith("bias") and None in each.names]
    zero_biases = bool(lone) and all(each.kind == "inert" for each in lone)
    yield from settings.of_parts(place.pairing, place.folded, zero_biases=zero_biases)


def _blocks(places: list[_Place]) -> Iterator[BlockDifference]:
    blocks: dict[tuple[Stack, int | None, str], list[Match]] = {}
    for place in places:
        where = place.pairing.location
        key = where.stack, where.block, where.block_name or where.sublayer
        blocks.setdefault(key, []).extend(place.matches.values())
    for (stack, block, name), matches in blocks.items():
        if differing := [each for each in matches if each.kind not in (None, *SAME_VALUES)]:
            measured = any(each.distance for each in differing)
            total = Distance.total(each.distance for each in matches if each.distance)
            yield BlockDifference(
                block=block,
                stack=stack,
                name=name,
                tensors=len(matches),
                differing=len(differing),
                max_error=total.largest if measured else None,
                relative_error=total.relative if measured else None,
            )
