"""This module records when Fast-LLM's code changed, and what is known about the code that wrote a file."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import date, timedelta

from blockport.converters.core.option_names import option
from blockport.errors import AmbiguousCheckpointError

# Each is the first day of the new behaviour on the main branch.
FIRST_COMMIT = date(2024, 1, 1)
FROZEN_GROUPS = date(2025, 3, 26)
FIRST_HYBRIDS = date(2025, 4, 24)
DISCRETE_RENAMED = date(2025, 6, 11)
HEADS_NUMBERED = date(2025, 6, 16)
GROUPED_MAMBA = date(2025, 7, 17)
ONE_SSM_KIND = date(2025, 8, 12)
PARALLEL_SSM = date(2025, 9, 17)
SPLIT_CONFIG = date(2025, 9, 18)
SECTIONS_RENAMED = date(2025, 10, 3)
HIDDEN_SIZE_MOVED = date(2025, 10, 6)
FIRST_VISION = date(2025, 11, 24)
PATCHES_LINEAR = date(2025, 12, 1)
AXES_APART = date(2025, 12, 4)
KDA_GATE_SILU = date(2025, 12, 11)
MAMBA_1_REMOVED = date(2025, 12, 13)
LOGITS_UNSCALED = date(2026, 1, 22)
MAPPINGS_SORTED = date(2026, 1, 22)
VERSION_0_4 = date(2026, 3, 17)
DECAY_REORDERED = date(2026, 6, 19)

DAY = timedelta(days=1)


@dataclass
class Provenance:
    """This is what is known about the code that wrote a config. Reading the config adds to it."""

    name: str
    code_date: date | None = None
    version: str | None = None
    model_type: str | None = None
    half_precision: bool = False
    """It is true if the model ran in 16 bits, which is what switches flash attention on."""
    tensor_names: Collection[str] | None = None
    """It is None for a config alone, and for flat shards."""
    written_by_fast_llm: bool = True
    """Checkpoint metadata always holds certain derived values. A training config need not."""
    partial: bool = False

    era: str = ""
    earliest: date = FIRST_COMMIT
    latest: date = date.max
    interleaved: set[tuple[str, str]] = field(default_factory=set)
    """These mixers store query and key rows as neighbouring pairs. Each is a block and a prefix in its mixer."""
    interleaved_in_encoder: set[tuple[str, str]] = field(default_factory=set)
    heads_own_blocks: bool = False
    """It is true for late 0.3's multi-token prediction, in which the first head holds the last block."""
    mixer_names: list[list[str]] = field(default_factory=list)
    """These are the parts of each stochastic mixer, in the order of the file."""
    undecided: date | None = None
    """This is the date of the change that `predates` could not decide on."""
    ssm_layer_scales: list[float | None] | None = None
    """This is `ssm.per_layer_lr_scale`, which only the order of flat shards still needs."""

    @property
    def legacy(self) -> bool:
        return not self.era.startswith(("0.3", "0.4"))

    def since(self, day: date) -> None:
        self.earliest = max(self.earliest, day)

    def until(self, change: date) -> None:
        self.latest = min(self.latest, change - DAY)

    def has_tensor(self, suffix: str, prefix: str = "") -> bool:
        return any(name.endswith(suffix) and name.startswith(prefix) for name in self.tensor_names or ())

    def predates(self, change: date, question: str) -> bool:
        """Tell whether the code is older than a change. The keys decide if they can, and `code_date` if not."""
        if self.latest < change or self.earliest >= change:
            return self.latest < change
        if self.code_date is None:
            self.undecided = change
            raise AmbiguousCheckpointError(
                f"{self.name}: {question} That changed on {change}, and these files do not tell which side of it they "
                f"are from. Pass {option('code_date')} with the date of the Fast-LLM commit that wrote them."
            )
        return self.code_date < change
