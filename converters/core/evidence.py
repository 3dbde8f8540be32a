"""Evidence says who agreed that a conversion kept the model, and one sentence says what is still unproven."""

from collections.abc import Mapping, Sequence
from typing import Literal

from blockport.converters.core.option_names import option

Evidence = Literal["unverified", "consistent", "independent", "failed"]
Side = Literal["source", "output"]
Agreement = Mapping[Side, Sequence[str]]
"""This names the outside code that agreed, by the side that it ran."""

EVIDENCE_DESCRIPTION = (
    "`unverified`: no comparison was completed. `consistent`: as blockport reads them, the two are the same model. "
    "`independent`: code that is not blockport's agrees too. `failed`: a check found a difference."
)
DETAIL_DESCRIPTION = "One sentence that says who agreed, which side is still unproven, and which option proves it."


def explain_conversion(evidence: Evidence, agreed: Agreement) -> str:
    """Say in one sentence what the evidence about a source and its output leaves unproven, and what would prove it."""
    reference, judge = option("reference"), option("judge")
    remedy = f"{reference} proves the reading, and {judge} the writing."
    unproven = f"so blockport's reading of the source and its writing of the output are both unproven: {remedy}"
    source, output = (_agrees(agreed.get(side, ())) for side in ("source", "output"))
    if evidence == "failed":
        return f"A check found a difference, {unproven}"
    if evidence == "unverified":
        return f"No comparison of a source with its output was completed, {unproven}"
    if evidence == "consistent":
        return f"No other code has confirmed this, {unproven}"
    if source and output:
        return f"On the source {source}, and on the output {output}, so neither side is unproven."
    if source:
        return f"On the source {source}, but blockport's writing of the output is still unproven: {judge} proves it."
    if output:
        return (
            f"On the output {output}, but blockport's reading of the source is still unproven: {reference} proves it."
        )
    return f"Other code agrees, but the report does not say on which side, so either may be unproven: {remedy}"


def explain_checkpoint(evidence: Evidence, agreed: Agreement) -> str:
    """Say the same of a checkpoint that was compared with no other."""
    if evidence == "independent":
        who = _agrees([name for names in agreed.values() for name in names]) or "other code agrees"
        return (
            f"On this checkpoint {who} with blockport, but any conversion is still unproven: "
            f"compare the source with its output, where {option('judge')} proves the writing."
        )
    found = "A check found a difference" if evidence == "failed" else "No other code has confirmed this checkpoint"
    return (
        f"{found}, so blockport's reading of it is unproven: {option('reference')} proves that, "
        f"and {option('judge')} proves the writing of an output."
    )


def _agrees(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return " and ".join(names) + (" agree" if len(names) > 1 else " agrees") if names else ""
