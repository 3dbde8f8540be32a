"""The wheel, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from support.checkpoints import EXAMPLE, ROOT

FOLDERS = ("cli", "service", "converters", "model")


def test_the_wheel_holds_the_whole_package_and_works_by_itself(tmp_path):
    # Without the links in src/blockport, as a checkout on some systems has it.
    tree = tmp_path / "tree"
    for folder in (*FOLDERS, "src"):
        skipped = shutil.ignore_patterns("__pycache__", *(FOLDERS if folder == "src" else ()))
        shutil.copytree(ROOT / folder, tree / folder, ignore=skipped)
    shutil.copytree(ROOT / "examples", tree / "examples")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tree, check=True, capture_output=True
    )

    with zipfile.ZipFile(next((tree / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [
        path.relative_to(tree).as_posix()
        for folder in (*FOLDERS, "src")
        for path in (tree / folder).rglob("*")
        if path.is_file()
    ]
    files += ["examples/legacy-training.yaml", *(f"examples/legacy-hybrid/{path.name}" for path in EXAMPLE.iterdir())]
    assert packed == {f"blockport/{name.removeprefix('src/blockport/')}" for name in files}

    script = (
        "import blockport; from blockport.service.web.examples import CHECKPOINT; "
        "blockport.convert(CHECKPOINT, 'out', to='fast-llm'); print(CHECKPOINT)"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(tmp_path / "site")), done.stderr
    assert (tmp_path / "out" / "metadata.yaml").is_file()
