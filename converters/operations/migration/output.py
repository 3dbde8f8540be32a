"""This module keeps a migrated config from being written over its source or into a checkpoint."""

import os
from collections.abc import Collection
from pathlib import Path

from blockport.converters.containers.folder import INDEX_FILE, is_weight_file
from blockport.converters.formats import registry
from blockport.converters.io.overlap import UNCHANGED, identity, lies_in, require_no_inputs
from blockport.converters.io.source import LocalSource
from blockport.errors import OutputError


def check_output(output: Path, source: Path | None, named: Collection[Path]) -> None:
    """Refuse the file that is being migrated, those that it names, and any whose change would damage a checkpoint."""
    # A link may lead into a checkpoint, or out of one, as in the Hub client's cache.
    for path in (output, Path(os.path.realpath(output))):
        if _belongs_to_checkpoint(path):
            raise OutputError(
                f"{output} belongs to the checkpoint in {path.parent}, whose weights would not match it. "
                "Write the config elsewhere, or run `blockport convert` to migrate the whole checkpoint."
            )
    if source is not None and identity(output) == identity(source):
        raise OutputError(f"{output} is the file that is being migrated, {UNCHANGED}. Name another file for -o.")
    require_not_named(output, named)


def require_not_named(output: Path, named: Collection[Path]) -> None:
    """Refuse to replace a file or folder that holds something which the config names, such as a dataset."""
    if held := next((path for path in named if lies_in(path, output)), None):
        raise OutputError(
            f"Replacing {output} would delete {held}, which the config names, {UNCHANGED}. Name another destination."
        )
    require_no_inputs(output, named)


def _belongs_to_checkpoint(path: Path) -> bool:
    try:
        names = [each.name for each in path.parent.iterdir()]
    except OSError:
        return False
    if not any(map(is_weight_file, names)):
        return False
    configs = registry.config_files()
    if not any(name in names for name in configs) and not any(
        each.detect(LocalSource(path.parent), names) for each in registry.formats()
    ):
        return False
    # Even a new file of such a name changes how the folder is read.
    if path.name in (*configs, INDEX_FILE) or is_weight_file(path.name):
        return True
    # No format uses any other YAML file, so such a file is the user's own config.
    return path.exists() and path.suffix not in (".yaml", ".yml")
