"""On the path of the servers under test, to stop a job's process at a point that is too brief to hit from outside.

The file that FREEZE_FILE names holds the number of shards to finish first. Whoever obeys adds its id to that name.
"""

import contextlib
import os
import signal
import sys


def _freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def _obey():
    order = os.environ["FREEZE_FILE"]
    with contextlib.suppress(FileNotFoundError):
        os.rename(order, taken := f"{order}.{os.getpid()}")  # noqa: PTH104
        with open(taken) as file:  # noqa: PTH123
            shards = int(file.read())
        if not shards:
            _freeze()
            return
        parent = sys.modules["blockport.converters.io.processes.child"].Parent
        ask, answers = parent.ask, []

        def counted(*arguments):
            answers.append(ask(*arguments))
            if len(answers) == shards:
                _freeze()
            return answers[-1]

        parent.ask = counted


def _obey_in_jobs():
    """The processes that work for requests are forked in the same way, but they visit no workspace."""
    if (module := sys.modules.get("blockport.service.storage.workspace")) is None:
        return
    visit = module.Workspace.visit

    def obedient(*arguments):
        _obey()
        return visit(*arguments)

    module.Workspace.visit = obedient


os.register_at_fork(after_in_child=_obey_in_jobs)
