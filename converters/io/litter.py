"""Operating systems and tools leave files in a folder that are no part of the checkpoint in it."""

_FOLDERS = {".git", "__MACOSX"}
_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}
_CACHES = {".cache", "__pycache__"}


def is_litter(path: str, *, caches: bool = True) -> bool:
    """Tell whether a relative path was left by git or an operating system, or, with `caches`, lies in a cache."""
    parts = path.split("/")
    in_cache = caches and not _CACHES.isdisjoint(parts)
    return in_cache or not _FOLDERS.isdisjoint(parts) or parts[-1] in _FILES or parts[-1].startswith("._")
