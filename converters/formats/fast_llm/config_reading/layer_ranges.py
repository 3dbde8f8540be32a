"""A prototype of 0.2 had a default `transformer` section, and overrides for ranges of blocks."""

from blockport.converters.core.draft import Draft
from blockport.converters.core.log import IMPLIED
from blockport.model.config.model import MAX_BLOCKS

_UNIFORM = {"num_layers": 12, "hidden_size": 1024, "full_precision_residual": False}


def hoist_default(model: Draft) -> None:
    if "layers.default" in model and "transformer" in model:
        raise model.refuse(
            "transformer",
            "this is another name for layers.default, so only one of them may be given",
            "Remove one of the two",
        )
    model.move("layers.default", "transformer")


def sections(model: Draft, default: Draft, count: int) -> list[Draft]:
    """List the `transformer` section of each block. Blocks that one entry covers share one object."""
    chosen = [default] * count
    if "layers" not in model:
        return chosen
    layers = model.detach("layers")
    entries = layers.typed("layers", list, [])
    if len(entries) > MAX_BLOCKS:
        raise layers.refuse(
            "layers",
            f"expected at most {MAX_BLOCKS} entries, found {len(entries)}",
            "Merge the entries that have the same updates",
        )
    model.log.keep(layers.sources("layers"), IMPLIED, "Its ranges and updates are now named blocks in a pattern.")
    layers.pop("layers")
    for key in layers:
        raise layers.refuse(key, "unknown key; expected `default` or `layers`", "Rename or remove it")

    decoder = default.count("num_layers", 12, 0, MAX_BLOCKS)
    for number, data in enumerate(entries):
        name = f"layers.layers[{number}]"
        if not isinstance(data, dict) or data.keys() - {"layer_ranges", "updates"}:
            raise model.refuse(
                name,
                f"expected `layer_ranges` and `updates`, found {data!r:.80}",
                "Give the entry these two keys and no others",
            )
        covered = _covered(model, name, data.get("layer_ranges"), decoder)
        updates = Draft.read({"updates": data.get("updates")}, model.log, f"{name}.").section("updates")
        section = _updated(default, updates, name)
        if taken := [index for index in covered if chosen[index] is not default]:
            model.log.note(
                f"{name} also covers block {', '.join(map(str, taken))}, but a block takes only the first entry that "
                "covers it, so none of its updates apply there."
            )
        for index in covered:
            chosen[index] = section if chosen[index] is default else chosen[index]
    return chosen


def _covered(model: Draft, name: str, ranges: object, count: int) -> list[int]:
    if not isinstance(ranges, list) or not ranges:
        raise model.refuse(
            name,
            f"expected a list of layer_ranges that is not empty, found {ranges!r:.80}",
            "Add a range, or remove the entry",
        )
    covered: set[int] = set()
    for bounds in ranges:
        match {"begin": 0, "end": None, "step": 1, **bounds} if isinstance(bounds, dict) else None:
            case {"begin": int(begin), "end": int() | None as end, "step": int(step), **others} if (
                not others and min(begin, end or 0, step - 1) >= 0
            ):
                covered.update(range(begin, count if end is None else min(end, count), step))
            case _:
                raise model.refuse(
                    name,
                    f"expected `begin`, `end` and a positive `step`, found {bounds!r:.80}",
                    "Write a range such as {begin: 0, end: 4, step: 1}",
                )
    return sorted(covered)


def _updated(default: Draft, updates: Draft, name: str) -> Draft:
    section = default.copy()
    for key, node in updates.tree.items():
        path = key.replace("/", ".")
        if isinstance(node, dict) and (lost := sorted(section.section(path).tree.keys() - node.keys())):
            default.log.note(
                f"{name} replaces the whole `{key}` section, so {', '.join(lost)} goes back to its default in those "
                f"blocks. `{key}/...` would change a single value."
            )
        section.put(path, node, "An override for a range of layers, now part of a named block.")
    for key, usual in _UNIFORM.items():
        if section.get(key, usual) != default.get(key, usual):
            raise section.refuse(
                key,
                "this must be the same in all blocks, so an entry cannot change it",
                "Remove it from the entry's updates",
            )
    return section
