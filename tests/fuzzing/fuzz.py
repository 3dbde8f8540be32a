"""Fuzz one target with atheris: `fuzz.py TARGET [libFuzzer's options]`. `make fuzz` runs them all.

An input fails by raising anything but a BlockportError, by taking ten seconds, or by taking a gigabyte. It is saved
in the working directory, and replayed by naming that file after the target.
"""

import functools
import logging
import sys
from pathlib import Path

import atheris

sys.path[0] = str(Path(__file__).parent.parent)
with atheris.instrument_imports(include=["blockport", "tarfile", "zipfile"]):
    import blockport.converters.formats.fast_llm.distributed.reader
    import blockport.converters.formats.huggingface.writer
    import blockport.converters.operations.migration.migrate  # noqa: F401
    from fuzzing.targets import attempt

if __name__ == "__main__":
    logging.disable()
    target, *options = sys.argv[1:]
    attempt(target, b"")  # It makes the sound inputs, which is not to count as a slow one.
    defaults = ["-timeout=10", "-rss_limit_mb=1024", "-max_len=64", "-len_control=0", f"-artifact_prefix={target}-"]
    atheris.Setup([sys.argv[0], *defaults, *options], functools.partial(attempt, target))
    atheris.Fuzz()
