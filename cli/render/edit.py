"""This module renders what an edit changed."""

from collections import Counter
from typing import TYPE_CHECKING

from blockport.cli.render.text import section

if TYPE_CHECKING:
    from blockport.converters.core.edit_summary import EditSummary


def edit_sections(edit: "EditSummary", *, every_tensor: bool) -> list[str]:
    """Summarise the edit. With `every_tensor`, also list the tensors that were not simply kept."""
    rows = [("dropped", f"blocks {', '.join(map(str, edit.dropped_blocks))} of the source")] * bool(edit.dropped_blocks)
    changes: dict[str, list[str]] = {}
    for index, block in enumerate(edit.blocks):
        change = f"{block.source_mixer or 'no mixer'} -> {block.mixer or 'no mixer'}"
        if block.source is None:
            changes.setdefault("added", []).append(str(index))
        elif not block.untouched:
            place = str(index) if block.source == index else f"{index} (was {block.source})"
            changes.setdefault("changed" if block.mixer == block.source_mixer else change, []).append(place)
    rows += [(change, f"blocks {', '.join(places)}") for change, places in changes.items()]
    if edit.vocab_size != edit.source_vocab_size:
        rows.append(("vocabulary", f"{edit.source_vocab_size:,} -> {edit.vocab_size:,}"))
    counts = Counter(tensor.fate for tensor in edit.tensors)
    rows.append(("tensors", f"{counts['kept']} kept, {counts['derived']} derived, {counts['new']} new"))
    listed = [each for each in edit.tensors if every_tensor and each.fate != "kept"]
    tensors = [(each.name, each.fate, " + ".join(each.sources)) for each in listed]
    return [*section("Edit", rows), *section("Derived and new tensors", tensors)]
