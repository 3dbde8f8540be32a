"""The sections of a training config outside `model`, migrated for Fast-LLM 0.4.

The expected batches are those that Fast-LLM 0.2's own `GPTBatchConfig` derives.
"""

import json
import textwrap

import pytest
import yaml

import blockport

MODEL = {"base_model": {"transformer": {"num_layers": 2, "hidden_size": 64, "rotary": {"type": "default"}}}}
DEPTH, BREADTH = "depth_first_micro_batches", "breadth_first_micro_batches"


def migrate(gpus=None, distributed=None, **sections):
    model = MODEL | ({"distributed": distributed} if distributed else {})
    report = blockport.migrate_config({"model": model, **sections}, to="fast-llm", gpus=gpus)
    assert yaml.safe_load(report.text) == report.config
    return report


def memmap(path):
    return {"type": "memmap", "path": path}


def part(path, begin, end):
    return {"type": "slice", "dataset": memmap(path), "begin": begin, "end": end}


def warned(report, words):
    return any(words in warning for warning in report.warnings)


OLD = """\
# A run of spring 2025.
training:
  train_iters: 1_000  # About a day.
  evaluations:
    heldout:
      iterations: 5  # Keep it short.
      interval: 100
  test_iters: 0
  export: {format: apriel_ssm_thinker_hybrid, interval: 500}
batch:
  micro_batch_size: 2  # What fits.
  sequence_length: 512
  batch_size: 64  # From the paper.
  cross_document_attention: no
data:
  datasets:
    Training: {type: random}
    heldout: {type: random}
  sampling:
    seed: 7
pretrained:
  format: llama
  path: models/llama
  model_weights: yes
model:
  distributed:
    seed: 3  # Lucky.
    training_dtype: bf16
"""
NEW = """\
# A run of spring 2025.
training:
  train_iters: 1_000  # About a day.
  export:
    format: apriel_hybrid_ssm
    interval: 500
  evaluators:
    heldout:
      type: loss
      # Keep it short.
      iterations: 5
      interval: 100
data:
  datasets:
    heldout: {type: random}
    training:
      type: random
  seed: 7
  # What fits.
  micro_batch_size: 1024
  maximum_document_length: 512
pretrained:
  format: llama
  path: models/llama
  model_weights: yes
model:
  distributed:
    seed: 3  # Lucky.
    compute_dtype: bf16
schedule:
  # From the paper.
  depth_first_micro_batches: 4
"""


def test_a_whole_file_keeps_its_comments_and_its_untouched_lines(tmp_path):
    (tmp_path / "old.yaml").write_text(OLD)
    report = blockport.migrate_config(tmp_path / "old.yaml", to="fast-llm", gpus=8, output=tmp_path / "new.yaml")
    assert (report.text, report.obsolete_keys, report.gpus, report.tokens_per_step) == (NEW, {}, 8, 32768)
    (reason,) = (change.reason for change in report.changes if change.source == "batch.batch_size")
    assert "64 sequences x 512 = 32,768" in reason
    assert "1024 tokens x 4 micro-batches x 8 data-parallel ranks = 32,768" in reason
    again = blockport.migrate_config(tmp_path / "new.yaml", to="fast-llm", gpus=8, strict=True)
    assert (again.text, again.changes, again.warnings) == (NEW, [], [])


def test_without_gpus_the_batch_is_left_and_a_second_run_settles_it(tmp_path):
    with pytest.raises(blockport.UnfinishedMigrationError, match="batch.batch_size.*--gpus") as caught:
        blockport.migrate_config(yaml.safe_load(OLD), to="fast-llm", output=tmp_path / "half.yaml", strict=True)
    half = caught.value.report
    assert half.config["batch"] == yaml.safe_load(OLD)["batch"]
    assert half.obsolete_keys.keys() == {f"batch.{key}" for key in half.config["batch"]}
    assert blockport.migrate_config(tmp_path / "half.yaml", to="fast-llm", gpus=8).config == yaml.safe_load(NEW)


@pytest.mark.parametrize(
    ("batch", "parallel", "micro", "depth", "breadth", "sequences"),
    [
        ({}, {}, 1, 1, 1, 8),
        ({"batch_size": 32}, {}, 4, 1, 1, 32),
        ({"batch_size": 32, DEPTH: 2}, {}, 2, 2, 1, 32),
        ({"batch_size": 32, "sequential_micro_batches": 4}, {}, 4, 1, 1, 32),
        ({"micro_batch_size": 3, DEPTH: 2, BREADTH: 5}, {}, 3, 2, 5, 240),
        ({"batch_size": 96, "micro_batch_size": 2}, {}, 2, 6, 1, 96),
        ({"batch_size": 96, "micro_batch_size": 2, DEPTH: 2}, {}, 2, 2, 3, 96),
        ({"batch_size": 96, "micro_batch_size": 2, BREADTH: 2}, {}, 2, 3, 2, 96),
        ({"batch_size": 96, "micro_batch_size": 2}, {"tensor_parallel": 2}, 2, 12, 1, 96),
        ({"batch_size": 96, "micro_batch_size": 2}, {"pipeline_parallel": 2}, 2, 1, 12, 96),
        ({"batch_size": 96, "micro_batch_size": 2}, {"tensor_parallel": 2, "sequence_data_parallel": 4}, 2, 48, 1, 96),
        ({"micro_batch_size": 2}, {"pipeline_parallel": 4}, 2, 1, 1, 4),
    ],
)
def test_tokens_per_step_stay_however_the_batch_is_stated(batch, parallel, micro, depth, breadth, sequences):
    report = migrate(8, parallel, batch={"sequence_length": 100, "micro_sequence_length": 25, **batch})
    assert report.config["data"] == {"micro_batch_size": micro * 100, "maximum_document_length": 100}
    schedule = {DEPTH: 1, BREADTH: 1} | report.config["schedule"]
    assert schedule == {DEPTH: depth, BREADTH: breadth, "micro_batch_splits": 4}
    assert (report.tokens_per_step, report.obsolete_keys) == (sequences * 100, {})


def test_a_batch_stated_per_gpu_needs_no_number_of_gpus():
    report = migrate(batch={"micro_batch_size": 2, DEPTH: 3})
    assert (report.config["data"]["micro_batch_size"], report.config["schedule"]) == (4096, {DEPTH: 3})
    assert (report.obsolete_keys, report.tokens_per_step) == ({}, None)


@pytest.mark.parametrize(("gpus", "tokens", "depth"), [(None, 200, 4), (8, 200, 2), (32, 100, 1)])
def test_the_config_that_a_trainer_saved_knows_its_gpus_and_can_move_to_others(gpus, tokens, depth):
    saved = {"world_size": 4, "rank": 0, "local_world_size": 4}
    report = migrate(gpus, saved, batch={"sequence_length": 100, "micro_batch_size": 2, DEPTH: 4})
    assert (report.config["data"]["micro_batch_size"], report.config["schedule"]) == (tokens, {DEPTH: depth})
    assert (report.config["model"]["distributed"], report.tokens_per_step) == ({"world_size": gpus or 4}, 3200)


@pytest.mark.parametrize(
    ("batch", "parallel", "message"),
    [
        ({"batch_size": 12, "micro_batch_size": 2}, {}, r"over 8 GPUs.*--gpus.*\(1, 2, 3, 6\)"),
        ({"batch_size": 2}, {"tensor_parallel": 3}, r"3 GPUs at a time.*\(3, 6\)"),
        ({DEPTH: 2}, {"pipeline_parallel": 2}, f"Use {BREADTH}"),
    ],
)
def test_gpus_that_the_old_code_refused_are_refused(batch, parallel, message):
    with pytest.raises(blockport.UsageError, match=message):
        migrate(8, parallel, batch=batch)


def test_a_placeholder_is_left_and_listed():
    report = migrate(8, batch={"batch_size": "${size}"}, training={"test_iters": 0, "train_iters": 1})
    assert (report.config["batch"], report.config["training"]) == ({"batch_size": "${size}"}, {"train_iters": 1})
    assert "expected a whole number" in report.obsolete_keys["batch"]
    assert list(migrate(8, batch={"batch_size": "${size}", "sequence_length": 64}).obsolete_keys) == ["batch"]


def test_too_few_learned_positions():
    def run(**stated):
        config = {"batch": {"sequence_length": 4096}, "model": {"base_model": {"tie_word_embeddings": True, **stated}}}
        return blockport.migrate_config(config, to="fast-llm")

    assert run().config["model"]["base_model"]["embeddings"]["num_position_embeddings"] == 4096
    assert list(run(max_position_embeddings=9).obsolete_keys) == ["model.base_model.embeddings.num_position_embeddings"]


EVERY_TEN = {"interval": 10, "iterations": 2}


@pytest.mark.parametrize(
    "training",
    [
        {"validation": EVERY_TEN},
        {"validation": {"Validation": EVERY_TEN}},
        {"evaluations": {"validation": EVERY_TEN}},
        {"evaluators": {"validation": {"interval": 10, "evaluator": {"type": "loss", "iterations": 2}}}},
        {"evaluators": {"interval": 10, "evaluator": {"type": "loss", "iterations": 2, "dataset_name": "validation"}}},
    ],
)
def test_every_spelling_of_validation(training):
    report = migrate(training=training, data={"datasets": {"Training": memmap("a"), "Validation": memmap("b")}})
    assert report.config["training"] == {"evaluators": {"validation": {"type": "loss", **EVERY_TEN}}}
    assert report.config["data"]["datasets"] == {"training": memmap("a"), "validation": memmap("b")}
    assert report.obsolete_keys == {}


def test_each_evaluator_keeps_its_dataset():
    wanted = {"quick": "web", "code": "web", "training": "training", "lost": "nowhere"}
    evaluators = {
        name: {"interval": 5, "evaluator": {"iterations": 1, "dataset_name": wanted[name]}} for name in wanted
    }
    datasets = {name: memmap(name) for name in ("training", "web", "code")}
    report = migrate(training={"evaluators": evaluators}, data={"datasets": datasets})
    new = report.config["data"]["datasets"]
    reads = {name: new[name]["path"] for name in report.config["training"]["evaluators"] if name != "lost"}
    assert reads == {"quick": "web", "web": "web", "training_2": "training"}
    assert list(report.obsolete_keys) == ["training.evaluators.lost"]


def test_an_evaluator_without_iterations_stays_off_and_lm_eval_gets_the_tokenizer():
    evaluators = {
        "off": {"interval": 5},
        "tasks": {"interval": 5, "evaluator": {"type": "lm_eval", "cli_args": ["-x"]}},
    }
    report = migrate(
        training={"evaluators": evaluators}, data={"tokenizer": {"format": "TokenizerFromFile", "path": "t"}}
    )
    assert report.config["training"]["evaluators"] == {
        "off": {},
        "tasks": {"interval": 5, "type": "lm_eval", "cli_args": ["-x"], "tokenizer": {"path": "t"}},
    }
    assert "tokenizer" not in report.config["data"]


def test_the_old_format_path_and_split_and_the_test_phase():
    training = {"train_iters": 50, "test_iters": 3, "validation": EVERY_TEN}
    report = migrate(None, {"seed": 5}, training=training, data={"path": ["3", "a", 1, "b"], "split": [6, 1, 1]})
    assert report.config["training"]["evaluators"]["test"] == {"type": "loss", "interval": 50, "iterations": 3}
    assert report.config["data"]["datasets"] == {
        name: {"type": "blended", "datasets": [part("a", *bounds), part("b", *bounds)], "weights": [3, 1]}
        for name, bounds in {"training": (0, 0.75), "validation": (0.75, 0.875), "test": (0.875, 1)}.items()
    }
    assert (report.config["data"]["seed"], report.obsolete_keys) == (5, {})
    assert all(warned(report, words) for words in ("no test phase", "legacy shuffling", "across documents"))


def test_the_old_index_is_spelled_out_where_it_can_be_read(tmp_path):
    data = {"format": "file", "path": str(tmp_path / "fast_llm_dataset.json")}
    assert list(migrate(data=data).obsolete_keys) == ["data.datasets.training"]
    (tmp_path / "fast_llm_dataset.json").write_text(json.dumps({"datasets": [{"prefix": "shard", "weight": 1}]}))
    assert migrate(data=data).config["data"]["datasets"] == {"training": part(str(tmp_path / "shard"), 0, 0.969)}
    assert blockport.migrate_config(data["path"], to="fast-llm").config == memmap("shard")


def test_a_prepared_dataset_config_is_migrated_alone_or_written_into_the_training_config(tmp_path):
    shard = {**memmap("shard"), "num_documents": 4, "num_tokens": 99}
    path = tmp_path / "dataset.yaml"
    data = {"datasets": {"training": {"type": "file", "path": str(path)}}}
    assert "could not be read" in migrate(data=data).obsolete_keys["data.datasets.training"]

    path.write_text(yaml.safe_dump({"type": "slice", "dataset": shard, "begin": 0, "end": 0.5}))
    assert migrate(data=data).config["data"]["datasets"] == {"training": part(str(tmp_path / "shard"), 0, 0.5)}
    alone = blockport.migrate_config(path, to="fast-llm")
    assert (alone.config, alone.source.format) == (part("shard", 0, 0.5), "dataset")

    path.write_text(alone.text)
    assert migrate(data=data).config["data"]["datasets"] == data["datasets"]
    path.write_text(yaml.safe_dump(memmap("/elsewhere/shard")))
    assert migrate(data=data).config["data"]["datasets"] == {"training": memmap("/elsewhere/shard")}
    assert list(blockport.migrate_config(path, to="fast-llm").obsolete_keys) == ["path"]


def test_dataset_types_that_are_gone(tmp_path):
    (tmp_path / "index.txt").write_text("b\na\n")
    folder = {"type": "concatenated_memmap", "path": str(tmp_path)}
    report = migrate(data={"datasets": {"training": {"type": "sampled", "sampling": {"seed": 9}, "dataset": folder}}})
    shards = [memmap(str(tmp_path / name)) for name in "ba"]
    assert report.config["data"]["datasets"] == {"training": {"type": "concatenated", "datasets": shards}}
    assert warned(report, "sampling.seed, 9")


@pytest.mark.parametrize(
    ("batch", "said", "unsaid"),
    [
        ({}, ["across documents", "no longer be switched off"], ["packed into"]),
        ({"cross_document_attention": False, "use_loss_masking_spans": True}, ["stays on"], ["across documents"]),
        ({"truncate_documents": False}, ["packed into"], ["stays on"]),
    ],
)
def test_what_trains_differently_is_said(batch, said, unsaid):
    report = migrate(batch=batch, data={"datasets": {"training": memmap("a")}})
    assert [words for words in said + unsaid if warned(report, words)] == said
    assert "batch" not in report.config
    assert report.config["data"].get("truncate_documents") == batch.get("truncate_documents")


def test_what_0_4_cannot_do_is_left_to_do():
    config = textwrap.dedent("""
        training:
          checkpoint: {interval: 5, callback: {script: upload.sh}}
          export: {format: starcoder2}
        data: {path: a, split: [1], fim: {rate: 0.5}, tokenizer: {path: t}}
        pretrained: {path: old, format: apriel_ssm_thinker_hybrid, load_config: architecture}
        reference_models:
          teacher: {pretrained: {path: big, format: distributed}, model: {type: hybrid_ssm}}
    """)
    report = migrate(**yaml.safe_load(config))
    new = report.config
    assert new["training"] == {
        "checkpoint": {"interval": 5},
        "export": {"format": "fast_llm", "optimizer_state": False},
    }
    fim = {"type": "fim", "rate": 0.5, "dataset": memmap("a"), "tokenizer": {"path": "t"}}
    assert new["data"]["datasets"] == {"training": fim}
    assert new["pretrained"] == {"path": "old", "format": "apriel_hybrid_ssm", "load_config": "model"}
    assert new["reference_models"]["teacher"]["model"] == {"type": "gpt"}
    assert "upload.sh" in report.obsolete_keys["training.checkpoint.callback"]
    left = {"data.datasets.training", "pretrained.path", "reference_models.teacher.pretrained.path"}
    assert left < report.obsolete_keys.keys()


def test_an_apriel_export_gets_its_pattern_in_full():
    base_model = {"transformer": {"num_layers": 4}, "hybrid_block_layout": ["t", "m2"], "ssm": {"d_xb": 1024}}
    config = {"training": {"export": {"format": "apriel_ssm_thinker_hybrid"}}, "model": {"base_model": base_model}}
    decoder = blockport.migrate_config(config, to="fast-llm").config["model"]["base_model"]["decoder"]
    assert decoder["pattern"] == ["attention", "mamba_2"] * 2


@pytest.mark.parametrize("inner", [{"type": "Random"}, {"type": None}, {"path": "shard"}])
def test_a_dataset_of_an_unknown_type_is_left_to_do(inner):
    report = migrate(8, data={"datasets": {"training": {"type": "slice", "dataset": inner}}})
    assert "which 0.4 refuses" in report.obsolete_keys["data.datasets.training"]
