"""The commands that work on a server's database directly act as its operator."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockport.service.infra.settings import Settings


@contextmanager
def operating(data_dir: Path | None) -> Iterator["Settings"]:
    """Yield the settings. Changes made within the block are recorded and logged as the operator's."""
    from blockport.service.changes.actor import OPERATOR, acting
    from blockport.service.infra import logs
    from blockport.service.infra.settings import Settings

    settings = Settings.load(data_dir=data_dir)
    logs.configure(settings.log_format, settings.log_level)
    with acting(OPERATOR):
        yield settings
