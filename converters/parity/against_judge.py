"""This form of the `independent` check has a checkpoint's own code load and run it, in another interpreter."""

from functools import partial

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.io.source import LocalSource
from blockport.converters.parity.against_recording import check_recording, read_recording
from blockport.converters.parity.execution import inputs
from blockport.converters.parity.execution.session import Session
from blockport.converters.parity.outside.interpreter import run_script
from blockport.converters.parity.outside.request import Judge
from blockport.model.config.section import known


def check_judge(checkpoint: Checkpoint, role: str, judge: Judge, session: Session) -> tuple[Check, dict[str, str]]:
    """Compare the judge's logits with ours for the same files. Also return what the judge said about its run.

    The `logits` check ties our reading of an output to its source, and allows for a cast, which a judge could not.
    """
    tokens = inputs.choose_tokens([checkpoint], windows=True, images=True)
    tick = partial(session.progress, "verifying", session.done, session.total)
    with run_script(judge.python, known(checkpoint.folder), tokens.for_script, tick) as (outcome, file):
        about = outcome.model_dump(include={"code", "version", "device", "dtype"}, exclude_none=True)
        if outcome.problem:
            status = "failed" if outcome.refused else "skipped"
            return Check(status=status, detail=outcome.explain(judge.label, role)), about
        recording = read_recording(LocalSource(file), checkpoint)
        check = session.run(partial(check_recording, checkpoint, recording, session, judged=role), checkpoint)
    gaps = list(dict.fromkeys(check.not_exercised + tokens.not_exercised))
    return check.model_copy(update={"inputs": tokens.description, "not_exercised": gaps}), about
