"""An experiment folder as Fast-LLM 0.2 leaves it, around a checkpoint that it wrote after step 7."""

import yaml

from support.checkpoints import fixture
from support.editing import copy

SAVED = fixture("legacy/with_optimizer")


def plant_run(lab, source=SAVED, name="runs/a", **sections):
    """The job was launched in `lab`, and names its files relative to that folder."""
    run = lab / name
    (copy(source.checkpoint, run / "checkpoint" / "7") / "ok").touch()
    (lab / "data").mkdir(exist_ok=True)
    (lab / "data" / "shard.idx").touch()
    (lab / "data" / "all.yaml").write_text("{type: memmap, path: shard, num_documents: 3, num_tokens: 99}")
    model = yaml.safe_load((source.checkpoint / "metadata.yaml").read_text())["config"]
    config = {
        "batch": {"batch_size": 32, "micro_batch_size": 2, "sequence_length": 16},
        "data": {"datasets": {"training": {"type": "file", "path": "data/all.yaml"}}},
        "model": model,
        "run": {"experiment_dir": name},
        "training": {"train_iters": 100},
        "type": f"train_{model['type']}",
    }
    (run / "config.yaml").write_text(yaml.safe_dump(config | sections))
    return run
