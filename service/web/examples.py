"""These are the paths of the bundled examples, which lie beside `service` in the checkout and in the wheel alike."""

from pathlib import Path

_FOLDER = Path(__file__).resolve().parents[2] / "examples"

CHECKPOINT = _FOLDER / "legacy-hybrid"
CONFIG = _FOLDER / "legacy-training.yaml"
