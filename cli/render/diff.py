"""This module renders the report of `diff`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from blockport.cli.render.text import describe_origin, remarks, section, table
from blockport.converters.core.display import ranges, setting, some

if TYPE_CHECKING:
    from blockport.converters.operations.diff.report import (
        BlockDifference,
        DiffReport,
        SettingDifference,
        TensorDifference,
    )

_FEW = 20
_SETTING_REMARKS = {"folded": "folded into the weights", "storage": "how the weights are stored"}
_HARMLESS = {
    "folded": "absorbed a setting",
    "retyped": "the same values in another type",
    "inert": "add nothing: zero biases, or a sublayer whose output is zero",
}


def render_diff(report: "DiffReport", *, everything: bool) -> str:
    origins = ("A", report.first), ("B", report.second)
    lines = [table([(side, f"{each.path} ({describe_origin(each)})") for side, each in origins], indent="")]
    lines += section("Settings", [_setting_row(each) for each in report.settings if each.kind == "changed"])
    header = ("", "Tensors that differ", "Relative error", "Largest error")
    lines += section("Blocks", [header, *map(_block_row, report.blocks)] if report.blocks else [])

    differing = [each for each in report.tensors if each.kind not in _HARMLESS]
    if everything or len(differing) <= _FEW:
        lines += section("Tensors", [(_name(each), _describe(each)) for each in differing])
    else:
        lines += _many_tensors(differing)

    rows = [_setting_row(each) for each in report.settings if each.kind in _SETTING_REMARKS]
    for kind, text in _HARMLESS.items():
        names = [_name(each) for each in report.tensors if each.kind == kind]
        groups = [[name] for name in names] if everything else [names]
        rows += [(_count(group), f"{text} ({some(group)})") for group in groups if group]
    lines += section("Stored in another way, to the same effect", rows)

    training = [each for each in report.settings if each.kind == "training"]
    if everything or len(training) <= _FEW // 4:
        lines += section("Settings that do not change the logits", [_setting_row(each) for each in training])
    else:
        lines += ["", f"{len(training)} settings differ that do not change the logits. --all lists them."]
    return "\n".join([*lines, *remarks(report.notes, report.warnings), "", report.verdict])


def _many_tensors(tensors: Sequence["TensorDifference"]) -> list[str]:
    """Show the tensors that changed most, and a line for each other kind of difference."""
    changed = [each for each in tensors if each.kind == "changed"]
    changed.sort(key=lambda each: -(float("inf") if each.relative_error is None else each.relative_error))
    rows = [(_name(each), _describe(each)) for each in changed[: _FEW // 2]]
    rows += [(f"{len(rest)} more", "changed less")] if (rest := changed[_FEW // 2 :]) else []
    groups: dict[str, list[str]] = {}
    for each in (each for each in tensors if each.kind != "changed"):
        groups.setdefault(_what(each), []).append(_name(each))
    rows += [(_count(names), f"{what} ({some(names)})") for what, names in groups.items()]
    return section("Tensors (--all lists each)", rows)


def _setting_row(each: "SettingDifference") -> tuple[str, str]:
    first, second = ("none" if value is None else setting(value) for value in (each.first, each.second))
    where = f" in block{'s' * (len(each.blocks) > 1)} {ranges(each.blocks)}" if each.blocks else ""
    remark = f": {_SETTING_REMARKS[each.kind]}" if each.kind in _SETTING_REMARKS else ""
    return each.setting, f"{first} -> {second}{where}{remark}"


def _block_row(each: "BlockDifference") -> tuple[str, ...]:
    errors = ("-" if error is None else f"{error:.2g}" for error in (each.relative_error, each.max_error))
    name = each.name if each.block is None else f"{each.block} {each.name}"
    name = name if each.stack == "decoder" else f"vision encoder {name}"
    return name, f"{each.differing} of {each.tensors}", *errors


def _name(each: "TensorDifference") -> str:
    return each.name + (f" (B's {each.second_name})" if each.second_name else "")


def _count(names: Sequence[str]) -> str:
    return f"{len(names)} tensor{'s' * (len(names) != 1)}"


def _what(each: "TensorDifference") -> str:
    first, second = each.dtypes
    types = f", {first} -> {second}" * (first != second)
    words = {"only_first": "only in A", "only_second": "only in B", "shape": f"{each.shapes[0]} -> {each.shapes[1]}"}
    return words.get(each.kind, each.kind + types)


def _describe(each: "TensorDifference") -> str:
    if not each.values:
        return _what(each)
    count = f"{each.changed:,} of {each.values:,} {'common ' * (each.kind == 'shape')}values"
    if each.relative_error is None or each.max_error is None:
        return f"{_what(each)}: {count}, with NaN or infinity"
    if not each.changed:
        return f"{_what(each)}: the common rows are the same"
    return f"{_what(each)}: {count}, relative error {each.relative_error:.2g}, largest {each.max_error:.2g}"
