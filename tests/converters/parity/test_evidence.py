"""A report and a batch say who agreed, and which side is still unproven."""

import shutil

import pytest

import blockport
from blockport.cli.render.batch import render_batch
from blockport.converters.core.option_names import options_as_fields
from blockport.converters.core.report import Check, Witness
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS


@pytest.fixture(scope="module")
def report(factory):
    return factory.convert(EXAMPLE, "fast-llm")


def witnessed(report, status, **sides):
    witnesses = [
        Witness(kind="judge", code="Fast-LLM", version="0.4", side=side, status=outcome)
        for side, outcome in sides.items()
    ]
    independent = Check(status=status, detail="", witnesses=witnesses)
    return report.model_copy(update={"checks": report.checks | {"independent": independent}})


@pytest.mark.parametrize(
    ("status", "sides", "evidence", "flags"),
    [
        ("skipped", {}, "consistent", ["--reference", "--judge"]),
        ("skipped", {"output": "skipped"}, "consistent", ["--reference", "--judge"]),
        ("passed", {"source": "passed"}, "independent", ["--judge"]),
        ("skipped", {"source": "passed", "output": "skipped"}, "independent", ["--judge"]),
        ("passed", {"output": "passed"}, "independent", ["--reference"]),
        ("passed", {"source": "passed", "output": "passed"}, "independent", []),
        ("passed", {}, "independent", ["--reference", "--judge"]),
        ("failed", {"source": "passed", "output": "failed"}, "failed", ["--reference", "--judge"]),
    ],
)
def test_the_sentence_names_the_flag_for_each_unproven_side(report, status, sides, evidence, flags):
    stated = witnessed(report, status, **sides).model_dump()
    assert stated["evidence"] == evidence
    assert [flag for flag in ("--reference", "--judge") if flag in stated["evidence_detail"]] == flags
    assert ("Fast-LLM 0.4 agrees" in stated["evidence_detail"]) == (evidence == "independent" and bool(sides))


def test_evidence_comes_from_the_checks_alone(report):
    assert type(report).model_validate(report.model_dump() | {"evidence": "independent"}).evidence == "consistent"
    skipped = report.checks | {"logits": Check(status="skipped", detail="")}
    assert witnessed(report.model_copy(update={"checks": skipped}), "passed", output="passed").evidence == "unverified"
    with options_as_fields():
        assert report.evidence_detail.endswith(
            "`reference` proves the reading, and the server's `BLOCKPORT_JUDGES` the writing."
        )


def test_one_checkpoint_says_nothing_about_a_conversion():
    assert blockport.verify(EXAMPLE, EXAMPLE).evidence == "unverified"
    recorded = blockport.verify(EXAMPLE, reference=EXAMPLE_LOGITS)
    assert recorded.evidence == "independent"
    assert "any conversion is still unproven" in recorded.evidence_detail


def test_a_batchs_table_shows_the_evidence_of_each_row(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "old" / "a")
    batch = blockport.batch(tmp_path / "old", tmp_path / "new", to="fast-llm", verify=True, jobs=1)
    header, row, _, legend, _ = render_batch(batch).splitlines()
    assert (header.split()[2], row.split()[2], batch.items[0].verified) == ("EVIDENCE", "consistent", True)
    assert legend == f"1 consistent: {batch.items[0].evidence_detail}"
    assert "--judge" in legend
