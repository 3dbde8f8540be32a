"""The commands and the snippet of the README, and those of the page on migrating, run as written."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/migrating.md"])
def test_the_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("blockport")]
    assert len(commands) >= 3
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    scripts = [["sh", "-ec", "\n".join(commands)], *([sys.executable, "-c", code] for code in blocks(page, "python"))]
    for script in scripts:
        done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_tables_of_formats_are_what_the_code_says():
    generator = runpy.run_path(str(ROOT / "docs" / "make_formats.py"))
    assert generator["page"]() == generator["PAGE"].read_text(), "run: python docs/make_formats.py"


def test_the_example_of_a_format_is_the_tested_one():
    toy = (ROOT / "tests" / "support" / "toy_format.py").read_text()
    assert toy in blocks("docs/architecture.md", "python"), "copy tests/support/toy_format.py into the page"


def test_the_readme_names_only_commands_that_the_makefile_has():
    named = [
        line.split()[1] for block in blocks("README.md", "sh") for line in block.splitlines() if line[:5] == "make "
    ]
    assert named == ["install", "run", "test"]
    subprocess.run(["make", "--dry-run", *named], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
