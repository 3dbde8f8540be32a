"""During a check, transformers must compute with its own torch code, and print nothing.

On a GPU it prefers the kernels of other packages where those are installed. Their Triton code rounds products to TF32,
which torch's switches do not reach, and that is more noise than a check allows.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

_KERNEL_WRAPPER = "transformers.integrations.hub_kernels"
_HUB_KERNELS = "USE_HUB_KERNELS"
_KERNEL_PACKAGES = {"mamba_ssm", "causal_conv1d", "fla"}


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Stop transformers 5 from downloading kernels. It reads this variable when it is imported."""
    was_unset = _HUB_KERNELS not in os.environ
    os.environ.setdefault(_HUB_KERNELS, "0")
    try:
        yield
    finally:
        if was_unset:
            os.environ.pop(_HUB_KERNELS, None)


@contextmanager
def without_installed_kernels(model_class: type) -> Iterator[None]:
    """Make a class of transformers behave as if no package of kernels were installed."""
    modelling = sys.modules[model_class.__module__]
    # Version 4 binds the packages' functions to names in each modelling file, and falls back where they are None.
    bound = [name for name, value in vars(modelling).items() if _package_of(value) in _KERNEL_PACKAGES]
    changes: list[tuple[object, str, object]] = [(modelling, name, None) for name in [*bound, "is_fast_path_available"]]
    changes.append((modelling, "_lazy_load_causal_conv1d", lambda: (None, None)))  # This one may even download.
    # Version 5 chooses in one wrapper, which takes the torch code whenever it believes that a model is being exported.
    changes.append((sys.modules.get(_KERNEL_WRAPPER), "is_torchdynamo_exporting", lambda: True))
    with ExitStack() as undo:
        for module, name, value in changes:
            if hasattr(module, name):
                undo.enter_context(mock.patch.object(module, name, value))
        yield


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


@contextmanager
def quiet() -> Iterator[None]:
    from transformers.utils import logging as their_logging

    theirs: Any = their_logging
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        undo.callback(theirs.set_verbosity, theirs.get_verbosity())
        theirs.set_verbosity(logging.CRITICAL)
        if theirs.is_progress_bar_enabled():
            undo.callback(theirs.enable_progress_bar)
            theirs.disable_progress_bar()
        yield
