"""This module renders a batch as a table with one row for each checkpoint."""

from collections import Counter
from typing import TYPE_CHECKING

from blockport.cli.render.text import table
from blockport.converters.core.display import size

if TYPE_CHECKING:
    from blockport.converters.core.report import BatchItem, BatchReport


def render_batch(report: "BatchReport") -> str:
    def outcome(item: "BatchItem") -> str:
        warned = f"{len(item.warnings)} warning{'s' * (len(item.warnings) > 1)}" if item.warnings else ""
        replaced = item.replaced and f"{'would replace' if report.dry_run else 'replaced'} {item.replaced}"
        return item.error or ", ".join(filter(None, [warned, replaced]))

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
    kinds = Counter((item.evidence, item.evidence_detail) for item in report.items if evidence(item))
    legend = "".join(f"{count} {word}: {sentence}\n" for (word, sentence), count in kinds.most_common())
    return f"{listing}\n\n{legend}{counts} for {report.target}, in {report.seconds:.1f} s. {where}"
