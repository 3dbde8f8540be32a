"""This module keeps a migrated config from being written over its source or into a checkpoint."""

import os
from pathlib import Path

from blockport.converters.containers.folder import INDEX_FILE, is_weight_file
from blockport.converters.formats import registry
from blockport.converters.io.overlap import UNCHANGED, identity
from blockport.converters.io.source import LocalSource
from blockport.errors import OutputError


def check_output(output: Path, source: Path | None) -> None:
    """Refuse the file that is being migrated, and any file whose change would damage a checkpoint."""
    # A link may lead into a checkpoint, or out of one, as in the Hub client's cache.
    for path in (output, Path(os.path.realpath(output))):
        if _belongs_to_checkpoint(path):
            raise OutputError(
                f"{output} belongs to the checkpoint in {path.parent}, whose weights would not match it. "
                "Write the config elsewhere, or run `blockport convert` to migrate the whole checkpoint."
            )
    if source is not None and identity(output) == identity(source):
        raise OutputError(f"{output} is the file that is being migrated, {UNCHANGED}. Name another file for -o.")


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
