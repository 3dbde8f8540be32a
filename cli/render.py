"""Reports as text. Nothing here interprets markup, so users' names stay as they are."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from blockport.converters.core.display import setting, size

if TYPE_CHECKING:
    from pydantic import BaseModel

    from blockport.converters.core.report import (
        BatchItem,
        BatchReport,
        Check,
        CheckedReport,
        ConfigChange,
        ConversionReport,
        Drift,
        Inspection,
        MigrationReport,
        Origin,
        TargetFit,
        TensorMove,
    )

_COLOURS = {
    "passed": 32,
    "fits": 32,
    "converted": 32,
    "ready": 32,
    "unfinished": 33,
    "unreadable": 33,
    "failed": 31,
    "no": 31,
    "skipped": 33,
    "warning": 33,
    "note": 36,
}


def print_json(report: "BaseModel") -> None:
    print(json.dumps(report.model_dump(mode="json"), indent=2))


def _visible(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table(rows: Iterable[Sequence[str]], indent: str = "  ") -> str:
    """Columns of cells. On a terminal, status words are coloured and the last column wraps."""
    cells = [[_visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][:-1]
    margin = len(indent) + sum(widths) + 2 * len(widths)
    terminal = sys.stdout.isatty()
    room = max(shutil.get_terminal_size().columns - margin, 40)
    lines = []
    for row in cells:
        left = (
            _paint(cell, terminal) + " " * (width - len(cell) + 2) for cell, width in zip(row, widths, strict=False)
        )
        last = textwrap.wrap(row[-1], room, break_on_hyphens=False, break_long_words=False) if terminal else [row[-1]]
        lines.append((indent + "".join(left) + f"\n{' ' * margin}".join(last)).rstrip())
    return "\n".join(lines)


def _paint(cell: str, terminal: bool) -> str:
    return f"\x1b[{_COLOURS[cell]}m{cell}\x1b[0m" if terminal and cell in _COLOURS else cell


def section(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", title, table(rows)] if rows else []


def remarks(notes: Sequence[str], warnings: Sequence[str]) -> list[str]:
    rows = [("note", text) for text in notes] + [("warning", text) for text in warnings]
    return ["", table(rows)] if rows else []


def _origin(origin: "Origin") -> str:
    word = {"blockport": "version", "native": "version", "huggingface": "type"}.get(origin.format, "era")
    return f"{origin.format}, {word} {origin.era}"


def _runs(layout: Sequence[str]) -> str:
    runs = [(name, len(list(group))) for name, group in groupby(layout)]
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)


def _fit(fit: "TargetFit") -> str:
    if fit.model_type == "blockport":
        return "as blockport, since no stock type fits: its users will need blockport installed to load it"
    return f"as {fit.model_type}" if fit.model_type else "; ".join(fit.obstacles)


def inspection(report: "Inspection") -> str:
    facts = [
        ("format", _origin(report)),
        ("weights", f"{report.parameters:,} parameters, {size(report.size)} of {' and '.join(report.dtypes)}"),
        ("sizes", f"{len(report.layout)} blocks, hidden size {report.hidden_size}, vocabulary {report.vocab_size:,}"),
        ("layout", _runs(report.layout)),
        ("extra heads", _runs(report.prediction_blocks)),
        ("optimizer", "Adam moments" if report.has_optimizer else ""),
        ("side files", ", ".join(report.side_files)),
    ]
    blocks = [
        (
            name,
            " + ".join(filter(None, (block.mixer, block.mlp))),
            f"{block.parameters:,} parameters" + ", shared" * block.shared,
        )
        for name, block in report.blocks.items()
    ]
    targets = [
        (name, "fits" if fit.fits else "no", _fit(fit))
        for name, fit in report.targets.items()
        if fit.fits or not name.startswith("hf:")  # Those that do not fit would fill the screen; the JSON has them.
    ]
    parts = [
        report.path,
        table(fact for fact in facts if fact[1]),
        *section("Blocks", blocks),
        *section("Targets", targets),
    ]
    return "\n".join([*parts, *remarks(report.notes, report.warnings)])


def checks(report: "CheckedReport") -> list[str]:
    rows = [row for name, check in report.checks.items() for row in _check_rows(name, check)]
    environment = report.environment
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    title = f"Checks (on {environment.device} in {environment.dtype}; {versions})" if environment.device else "Checks"
    speeds = [
        (
            each.backend,
            each.dtype,
            "baseline" if each.backend == "reference" else "passed" if each.passed else "failed",
            f"error {_figure(each.relative_error)} of {_figure(each.tolerance)} allowed",
            f"{each.tokens_per_second:,.0f} tokens/s",
        )
        for check in report.checks.values()
        for each in check.backends
    ]
    return [*section(title, rows), *section("Back ends", speeds)]


def _figure(value: float | None, style: str = ".2g") -> str:
    return "not finite" if value is None else format(value, style)


def _check_rows(name: str, check: "Check") -> list[tuple[str, str, str]]:
    def figures(logits: "Check | Drift") -> str:
        return (
            f"largest error {_figure(logits.max_error)}, KL divergence {_figure(logits.kl_divergence)}, "
            f"top-1 agreement {_figure(logits.top1_agreement, '.1%')}"
        )

    lines = []
    if wrong := [str(block.block) for block in check.blocks if not block.passed]:
        lines.append(f"Blocks that differ: {', '.join(wrong)}.")
    if check.top1_agreement is not None:
        lines.append(f"Logits{' without the cast' if check.drift else ''}: {figures(check)}.")
    if check.drift:
        lines.append(f"Drift from the cast: {figures(check.drift)}.")
    if check.not_exercised:
        lines.append(f"Not exercised: {' '.join(check.not_exercised)}")
    return [(name, check.status, check.detail), *(("", "", line) for line in (*lines, *check.fallbacks))]


def config_changes(changes: Sequence["ConfigChange"]) -> str:
    """A diff: each old setting, what it became, and why."""
    lines = []
    for source, group in groupby(changes, lambda change: change.source):
        related = list(group)
        if source is not None:
            lines.append(f"- {source}: {setting(related[0].old)}")
        for change in related:
            reason = "" if change.reason == "Renamed." else f"  # {change.reason}"
            if change.target is None:
                lines[-1] += f"  # Dropped. {change.reason}"
            else:
                lines.append(f"+ {change.target}: {setting(change.new)}{reason}")
    return "\n".join(f"  {_visible(line)}" for line in lines)


def _tensor_moves(moves: Sequence["TensorMove"]) -> list[tuple[str, ...]]:
    def sources(move: "TensorMove") -> str:
        names = [re.sub("/weights$", "", name) for name in move.sources]
        return " + ".join(names[:4]) + (f" + {len(names) - 4} more" if len(names) > 4 else "")

    return [
        (
            move.target.removesuffix("/weights"),
            "<-",
            sources(move) + (f" ({', '.join(move.operations)})" if move.operations else ""),
        )
        for move in moves
    ]


def conversion(report: "ConversionReport") -> str:
    source = report.source
    lines = [f"{source.path} ({_origin(source)}) -> {report.destination} ({report.target})"]
    if report.dry_run:
        lines += ["", "Config changes", config_changes(report.config_changes)] if report.config_changes else []
        lines += section("Tensor moves", _tensor_moves(report.tensor_moves))
        lines += section("Files", [(name, size(count)) for name, count in report.files.items()])
    dropped = [
        (reason, [item.name for item in items]) for reason, items in groupby(report.dropped, lambda item: item.reason)
    ]
    rows = [(names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else ""), reason) for reason, names in dropped]
    lines += section("Left behind", rows)
    if report.dry_run or not report.failed:
        title = "--overwrite would remove" if report.dry_run else "Removed by --overwrite"
        lines += section(title, [(name,) for name in report.replaced])
    lines += [*checks(report), *remarks(report.notes, report.warnings), ""]

    total = size(sum(report.files.values()))
    if report.failed:
        lines.append("A check failed, so nothing was written.")
    elif report.dry_run:
        lines.append(f"Dry run: {total} would be written.")
    else:
        lines.append(
            f"Wrote {total} in {report.seconds:.1f} s, {'verified' if report.verified else 'unverified'}. "
            f"Its blockport_report.json lists {len(report.config_changes)} config changes and "
            f"{len(report.tensor_moves)} tensor moves."
        )
    return "\n".join(lines)


def migration(report: "MigrationReport") -> str:
    lines = [f"{report.source.path} ({_origin(report.source)}) -> {report.target}", ""]
    lines.append(config_changes(report.changes) if report.changes else "  It needs no change.")
    lines += section("Left as they are, to be changed by hand", list(report.obsolete_keys.items()))
    return "\n".join([*lines, *remarks(report.notes, report.warnings)])


def batch(report: "BatchReport") -> str:
    def outcome(item: "BatchItem") -> str:
        warned = f"{len(item.warnings)} warning{'s' * (len(item.warnings) > 1)}" if item.warnings else ""
        replaced = item.replaced and f"{'would replace' if report.dry_run else 'replaced'} {item.replaced}"
        return item.error or ", ".join(filter(None, ["verified" * item.verified, warned, replaced]))

    rows = [
        (item.path, item.status, item.format or "", item.era or "", size(item.size or 0), outcome(item))
        for item in report.items
    ]
    if not rows:
        return f"No checkpoint under {report.root} matches."
    counts = ", ".join(f"{count} {status}" for status, count in sorted(report.counts.items()))
    where = (
        "Dry run: nothing was written." if report.dry_run else f"The report is blockport_batch.json in {report.out}."
    )
    if "unreadable" in report.counts:
        where += " Unreadable folders get no output, so keep them."
    listing = table([("CHECKPOINT", "STATUS", "FORMAT", "ERA", "SIZE", ""), *rows], "")
    return f"{listing}\n\n{counts} for {report.target}, in {report.seconds:.1f} s. {where}"
