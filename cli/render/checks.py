"""This module renders the parity checks that `verify` and `convert` report."""

from typing import TYPE_CHECKING

from blockport.cli.render.text import remarks, section

if TYPE_CHECKING:
    from blockport.converters.core.report import Check, CheckedReport, Drift, ParityReport


def render_verification(report: "ParityReport") -> str:
    lines = [*check_sections(report), *remarks(report.notes, report.warnings), "", evidence_line(report)]
    if report.unfinished and not report.failed:
        lines += ["", f"Unfinished: {' and '.join(report.unfinished)} did not run. Follow the advice above."]
    return "\n".join(lines).lstrip("\n")


def evidence_line(report: "CheckedReport") -> str:
    return f"Evidence: {report.evidence}. {report.evidence_detail}"


def check_sections(report: "CheckedReport") -> list[str]:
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


def _check_rows(name: str, check: "Check") -> list[tuple[str, str, str]]:
    def figures(logits: "Check | Drift") -> str:
        return (
            f"largest error {_figure(logits.max_error)}, KL divergence {_figure(logits.kl_divergence)}, "
            f"top-1 agreement {_figure(logits.top1_agreement, '.1%')}"
        )

    lines = []
    if wrong := [block.label for block in check.blocks if not block.passed]:
        lines.append(f"Blocks that differ: {', '.join(wrong)}.")
    if name == "edit" and check.top1_agreement is not None:
        lines.append(f"Mean KL divergence from the source: {_figure(check.kl_divergence)} nats.")
    elif check.top1_agreement is not None and not check.identical:
        lines.append(f"Logits{' without the cast' if check.drift else ''}: {figures(check)}.")
    if check.drift:
        lines.append(f"Drift from the cast: {figures(check.drift)}.")
    if check.not_exercised:
        lines.append(f"Not exercised: {' '.join(check.not_exercised)}")
    return [(name, check.status, check.detail), *(("", "", line) for line in (*lines, *check.fallbacks))]


def _figure(value: float | None, style: str = ".2g") -> str:
    return "not finite" if value is None else format(value, style)
