"""This module fills in the recording script, and runs it in another interpreter."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from blockport.converters.io.source import Source

_BLANK = "GIVEN: dict[str, Any] = {}"
_COPY_BYTES = 16 << 20
_QUOTED = 600


class Outcome(BaseModel):
    """The script tells what ran, as far as it came, and why it stopped if it wrote no recording."""

    code: str | None = None
    version: str | None = None
    device: str | None = None
    dtype: str | None = None
    problem: str | None = None
    refused: bool = False
    """The code objected to the checkpoint. Any other problem lies in the installation or the machine."""

    def explain(self, interpreter: str, role: str) -> str:
        """Describe the problem. `role` is what the checkpoint is called, such as "the output"."""
        who = f"{self.code} {self.version} in {interpreter}" if self.code else interpreter
        problem = " ".join(str(self.problem).split()).rstrip(".")
        if len(problem) > _QUOTED:  # A nested error ends with its cause.
            problem = f"{problem[: _QUOTED // 2]} ... {problem[-_QUOTED // 2 :]}"
        if self.refused:
            return f"{who} refuses {role}: {problem}. Check that this is the version which the format belongs to."
        return (
            f"{who} could not run {role}: {problem}. "
            "Name an interpreter in which the checkpoint's own code runs on this machine."
        )


def script(**given: object) -> str:
    """Return the text of the script, with defaults for its arguments and the `tokens` that it is to run."""
    text = files(__package__).joinpath("record_logits.py").read_text(encoding="utf-8")
    values = {name: value for name, value in given.items() if value is not None}
    return text.replace(_BLANK, _BLANK.replace("{}", ascii(values)), 1)


@contextmanager
def run_script(
    python: str, folder: Source, given: Mapping[str, object], tick: Callable[[], None] = lambda: None
) -> Iterator[tuple[Outcome, Path]]:
    """Record the checkpoint in `folder`. Yield the outcome, and a file that exists if the outcome has no problem.

    `given` is as for `script`. `tick` is called about once a second, and stops the script by raising.
    """
    with TemporaryDirectory(prefix="blockport-") as scratch, _on_disk(folder, tick) as checkpoint:
        program, output, status, log = (Path(scratch, name) for name in ("record.py", "logits", "status", "log"))
        paths = {"checkpoint": str(checkpoint), "output": str(output), "status_file": str(status)}
        program.write_text(script(**given, **paths), encoding="utf-8")
        try:
            code = _run([python, str(program)], log, tick)
        except OSError as error:
            outcome = Outcome(problem=f"it does not start ({error.strerror})")
        else:
            if status.exists():
                outcome = Outcome.model_validate_json(status.read_bytes())
            else:
                end = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"exited with {code}"
                last = log.read_text(encoding="utf-8", errors="replace").strip()[-_QUOTED // 2 :]
                outcome = Outcome(problem=f"it recorded nothing and {end}. {last}")
        if outcome.problem:
            outcome.problem = outcome.problem.replace(str(checkpoint), str(folder))
        yield outcome, output


def _run(command: list[str], log: Path, tick: Callable[[], None]) -> int:
    # A server's settings hold its credentials, which other code has no use for.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("BLOCKPORT_")}
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=environment
        ) as process,
    ):
        try:
            for _ in process.stdout or ():
                tick()
        except BaseException:
            process.kill()
            raise
    return process.returncode


@contextmanager
def _on_disk(folder: Source, tick: Callable[[], None]) -> Iterator[Path]:
    """Yield a real folder with all of a checkpoint's files. Those that lie in a bucket are downloaded."""
    with folder.local_copy(lambda _: False) as copy:
        for name in [] if folder.local else folder.names():
            if (folder / name).is_file() and not (copy.path / name).exists():
                file = (folder / name).file()
                with (copy.path / name).open("wb") as target:
                    for start in range(0, file.size, _COPY_BYTES):
                        target.write(file.read(start, min(_COPY_BYTES, file.size - start)))
                        tick()
        yield copy.path.absolute()
