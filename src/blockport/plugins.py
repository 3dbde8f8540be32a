"""Other installed packages extend blockport through entry points, which every process finds for itself."""

from typing import Any

from blockport.errors import MissingDependencyError


def load_plugins(group: str) -> list[Any]:
    """Import the objects that the entry points of a group name, in the order of the entry points' names."""
    from importlib.metadata import entry_points  # This import is slow, and most help texts need no plugin.

    loaded = []
    for entry in sorted(entry_points(group=group), key=lambda entry: entry.name):
        try:
            loaded.append(entry.load())
        except Exception as error:
            raise MissingDependencyError(
                f"The plugin {entry.name} ({entry.value}) of {group} cannot be loaded: {error}. "
                "Repair or uninstall the package that provides it."
            ) from error
    return loaded
