"""This module renders a batch as a table with one row for each checkpoint."""

from collections import Counter
from typing import TYPE_CHECKING

from blockport.cli.render.text import printable, section, table
from blockport.converters.core.display import size

if TYPE_CHECKING:
    from blockport.converters.core.report import BatchConfig, BatchItem, BatchReport


def render_batch(report: "BatchReport") -> str:
    numbers: dict[str, int] = {}

    def cite(warnings: list[str]) -> str:
        """Many rows share a warning, so each text is printed once, under a number."""
        cited = [str(numbers.setdefault(text, len(numbers) + 1)) for text in warnings]
        return f"warning{'s' * (len(cited) > 1)} {' '.join(cited)}" if cited else ""

    def config_outcome(config: "BatchConfig") -> str:
        return config.error or ", ".join(filter(None, [config.destination, cite(config.warnings)]))

    def outcome(item: "BatchItem") -> str:
        written = f"as {item.target}" if "," in report.target and item.destination else ""
        replaced = item.replaced and f"{'would replace' if report.dry_run else 'replaced'} {item.replaced}"
        return item.error or ", ".join(filter(None, [written, cite(item.warnings), replaced]))

    def evidence(item: "BatchItem") -> str:
        return item.evidence if item.evidence_detail and item.status != "ready" else ""

    rows = [
        (item.path, item.status, evidence(item), item.format or "", item.era or "", size(item.size or 0), outcome(item))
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
    listing = table([("CHECKPOINT", "STATUS", "EVIDENCE", "FORMAT", "ERA", "SIZE", ""), *rows], "")
    left = [(each.path, *entry) for each in report.configs for entry in each.obsolete_keys.items()]
    commands = [f"  {printable(each.command)}" for each in report.configs if each.command]
    details = [
        *section("Configs", [(each.path, each.status, config_outcome(each)) for each in report.configs]),
        *section("Warnings", [(str(number), text) for text, number in numbers.items()]),
        *section("Left to do by hand", left),
        *(["", "To resume in Fast-LLM 0.4", *commands] if commands else []),
    ]
    listing = "\n".join([listing, *details])
    kinds = Counter((item.evidence, item.evidence_detail) for item in report.items if evidence(item))
    legend = "".join(f"{count} {word}: {sentence}\n" for (word, sentence), count in kinds.most_common())
    return f"{listing}\n\n{legend}{counts} for {report.target}, in {report.seconds:.1f} s. {where}"
