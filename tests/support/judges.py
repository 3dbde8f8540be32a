"""These stand-ins for a judge spare the tests of the plumbing an interpreter that imports torch."""

import sys

_PROGRAM = """#!{python}
import json, os, pathlib, runpy, shutil, sys
given = runpy.run_path(sys.argv[1])["GIVEN"]
files = {{path.name: path.stat().st_size for path in pathlib.Path(given["checkpoint"]).iterdir()}}
pathlib.Path(__file__ + ".json").write_text(json.dumps({{"files": files, "variables": list(os.environ)}}))
shutil.copy({recording!r}, given["output"])
pathlib.Path(given["status_file"]).write_text(json.dumps({{"code": "Fast-LLM", "version": "0.2.0"}}))
"""
_FAILING = """#!{python}
import json, os, pathlib, runpy, sys
outcome = {outcome!r} or os.kill(os.getpid(), 9)
pathlib.Path(runpy.run_path(sys.argv[1])["GIVEN"]["status_file"]).write_text(json.dumps(outcome))
"""


def replaying_judge(path, recording):
    """Write a program that answers with logits which Fast-LLM recorded. It notes what it saw in `path`.json."""
    path.write_text(_PROGRAM.format(python=sys.executable, recording=str(recording)))
    path.chmod(0o755)
    return path


def failing_judge(path, outcome):
    """Write a program that reports this outcome and records nothing. Without an outcome, it is killed."""
    path.write_text(_FAILING.format(python=sys.executable, outcome=outcome))
    path.chmod(0o755)
    return path
