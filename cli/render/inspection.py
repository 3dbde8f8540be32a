"""This module renders what `inspect` found in a checkpoint."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from blockport.cli.render.text import describe_origin, remarks, section, table
from blockport.converters.core.display import size

if TYPE_CHECKING:
    from blockport.converters.core.report import BlockSummary, EncoderSummary, Inspection, TargetFit


def render_inspection(report: "Inspection") -> str:
    vision = report.vision_encoder
    facts = [
        ("format", describe_origin(report)),
        ("weights", f"{report.parameters:,} parameters, {size(report.size)} of {' and '.join(report.dtypes)}"),
        ("sizes", f"{len(report.layout)} blocks, hidden size {report.hidden_size}, vocabulary {report.vocab_size:,}"),
        ("layout", _runs(report.layout)),
        ("extra heads", _runs(report.prediction_blocks)),
        ("vision encoder", _encoder(vision) if vision else ""),
        ("optimizer", "Adam moments" if report.has_optimizer else ""),
        ("side files", ", ".join(report.side_files)),
    ]
    targets = [
        (name, "fits" if fit.fits else "no", _fit(fit))
        for name, fit in report.targets.items()
        # The Hugging Face types that do not fit would fill the screen, so only the JSON lists them.
        if fit.fits or not name.startswith("hf:")
    ]
    parts = [
        report.path,
        table(fact for fact in facts if fact[1]),
        *section("Blocks", _blocks(report.blocks)),
        *section("Blocks of the vision encoder", _blocks(vision.blocks) if vision else []),
        *section("Targets", targets),
    ]
    return "\n".join([*parts, *remarks(report.notes, report.warnings)])


def _blocks(blocks: Mapping[str, "BlockSummary"]) -> list[tuple[str, str, str]]:
    return [
        (
            name,
            " + ".join(filter(None, ("input block" * block.input_block, block.mixer, block.mlp))),
            f"{block.parameters:,} parameters"
            + (", with shared weights" if block.input_block else ", shared") * block.shared,
        )
        for name, block in blocks.items()
    ]


def _encoder(vision: "EncoderSummary") -> str:
    height, width = vision.patch_size
    sizes = f"hidden size {vision.hidden_size}, patches of {height} by {width}, {vision.parameters:,} of the parameters"
    return f"{_runs(vision.layout) or 'no blocks'}; {sizes}"


def _runs(layout: Sequence[str]) -> str:
    runs = [(name, len(list(group))) for name, group in groupby(layout)]
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)


def _fit(fit: "TargetFit") -> str:
    if fit.fits:
        chosen = "blockport, since no stock type fits" if fit.model_type == "blockport" else fit.model_type
        return "; ".join(filter(None, (chosen and f"as {chosen}", fit.runs_in and f"runs in {fit.runs_in}")))
    first, *others = fit.obstacles
    return f"{first}; and {len(others)} more, which --json lists" if others else first
