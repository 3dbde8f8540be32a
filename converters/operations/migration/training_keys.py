"""This module knows the keys that each Fast-LLM version accepts in a training config, outside `model.base_model`."""

import re
from collections.abc import Iterator
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.formats.fast_llm.versions.dialects import SPLIT, V0_3, V0_4, Dialect
from blockport.converters.formats.fast_llm.writer import dtype_key

_INTERVAL = "interval offset"
_LM_EVAL = "add_bos_token cli_args iterations logits_cache max_length prefix_token_id truncation"

_COMMON = {
    "": "data model optimizer pretrained profiling reference_models run schedule training",
    "data": "data_sample_warn_time_ms datasets multiprocessing_context",
    "model": "base_model distributed multi_stage",
    # These two hold the keys of all versions, since `migrate_runtime` has removed those that only another one has.
    "model.distributed": "backend batch_data_parallel batch_data_rank compute_dtype data_parallel data_rank "
    "distributed_dims dp_seed_shift force_cpu_initialization inference_seed_shift local_rank local_world_size "
    "model_parallel num_nodes optimization_dtype pipeline_first pipeline_parallel pipeline_rank pp_gen_init_seed_shift "
    "pp_gen_seed_shift pp_seed_shift rank reference_config reproducible_init sample_seed_shift seed "
    "sequence_data_parallel sequence_data_rank sequence_tensor_parallel tensor_parallel tensor_rank test_seed_shift "
    "timeout tp_gen_init_seed_shift tp_gen_seed_shift tp_seed_shift train_seed_shift training_dtype use_cuda "
    "valid_seed_shift world_size",
    "model.multi_stage": "compile_all debug_activation_memory debug_all_param_gradients debug_global_tensors "
    "debug_layer_gradients debug_layer_outputs debug_param_gradients debug_param_init debug_param_update "
    "debug_tensor_parallel full_precision_gradients layers_per_stage num_grad_buffers num_weight_buffers "
    "pipeline_delay stages_per_pipeline_stage store_frozen_weights_in_optimization_precision zero_stage",
    "optimizer": "beta_1 beta_2 default_learning_rate_scale epsilon gradient_norm_clipping gradient_scaler "
    "learning_rate weight_decay",
    "optimizer.gradient_scaler": "constant hysteresis initial minimum window",
    "optimizer.learning_rate": "base decay_iterations decay_power decay_style minimum schedule warmup_iterations",
    "pretrained": "format load_config model_weights optimizer_state path timeout",
    "profiling": "averages cpu cuda cycles export log ranks skip table_width trace wait warmup",
    "run": "enable_all_loggers enable_triton_kernels experiment_dir experiment_name log_timestamps structured_logs "
    "tensor_logs torch_dynamo_enable triton_linear_kernels",
    "schedule": "data_overlap debug_schedule debug_send_recv pipeline_overlap profile_schedule skip_step throttle_cpu "
    "throttle_cpu_delay throttle_cpu_rate",
    "training": "checkpoint evaluators export logs num_workers prefetch_factor shutdown timeout train_iters wandb",
    "training.checkpoint": f"{_INTERVAL} keep keep_every",
    "training.evaluators.*": _INTERVAL,
    "training.export": f"{_INTERVAL} data_type format keep keep_every model_weights optimizer_state "
    "parameters_per_file",
    "training.logs": _INTERVAL,
    "training.shutdown": _INTERVAL,
    "training.wandb": "alert entity_name group_name project_name",
}
_BEFORE_0_4 = {
    "": "batch",
    "batch": "batch_size breadth_first_micro_batches cross_document_attention depth_first_micro_batches "
    "micro_batch_size micro_sequence_length sequence_length sequential_micro_batches truncate_documents "
    "use_loss_masking_spans",
    "data": "sampling tokenizer",
    "schedule": "data_batch_warn_time_ms estimate_critical_batch",
    "training": "test_iters",
    "training.checkpoint": "callback",
    "training.evaluators.*": "evaluator",
    "training.export": "callback",
}
_LAYERS = {
    SPLIT.name: (_COMMON, _BEFORE_0_4, {"data": "fim format path split"}),
    V0_3.name: (_COMMON, _BEFORE_0_4, {"run": "model_debug_level"}),
    V0_4.name: (
        _COMMON,
        {
            "": "callbacks",
            "data": "gpu maximum_document_length micro_batch_size seed shuffle truncate_documents",
            "run": "model_debug_level",
            "schedule": "breadth_first_micro_batches depth_first_micro_batches micro_batch_splits",
            "training.evaluators.*": f"{_LM_EVAL} communication_timeout_sec tokenizer",
        },
    ),
}

_RUNTIME_ONLY_IN_0_4 = ("backend", "use_cuda", "force_cpu_initialization", "inference_seed_shift")
_DATA_TYPE = re.compile(r"([\w.]+\.)?(b?float16|float(32|64)|bf16|fp(16|32|64)|u?int(8|16|32|64))|\$\{.+\}")
"""These are the names that Fast-LLM takes, and a template's placeholder, which passes through."""


def check_data_types(model: Draft) -> None:
    """Refuse a type in the `distributed` section that no Fast-LLM knows."""
    for key in ("training_dtype", "compute_dtype", "optimization_dtype"):
        path = f"distributed.{key}"
        if (name := model.get(path)) is not None and not _DATA_TYPE.fullmatch(str(name)):
            raise model.refuse(path, f"expected a data type, found {name!r:.40}", "Write bf16, fp16 or fp32")


def migrate_runtime(model: Draft, dialect: Dialect) -> None:
    """Migrate the `distributed` and `multi_stage` sections."""
    for old in ("training_dtype", "compute_dtype"):
        model.move(f"distributed.{old}", f"distributed.{dtype_key(dialect)}")
    model.move("distributed.distributed_timeout", "distributed.timeout")
    for key in (dtype_key(dialect), "optimization_dtype"):
        if isinstance(name := model.get(f"distributed.{key}"), str) and name.startswith("torch."):
            model.set(f"distributed.{key}", name.removeprefix("torch."))
    gone = ["test_seed_shift"] if dialect is V0_4 else _RUNTIME_ONLY_IN_0_4
    paths = [f"distributed.{key}" for key in gone] + ["multi_stage.compile_all"] * (dialect is V0_4)
    model.drop(paths, f"{dialect.name} has no such setting.")


def obsolete_keys(document: dict[str, Any], dialect: Dialect) -> dict[str, str]:
    """Return the keys outside `model.base_model` that the target refuses, each with a hint."""
    known: dict[str, set[str]] = {}
    for layer in _LAYERS[dialect.name]:
        for section, keys in layer.items():
            known.setdefault(section, {"type"}).update(keys.split())

    def visit(section: object, path: str, shape: str) -> Iterator[tuple[str, str]]:
        """Yield the unknown keys of a section. `shape` is its path with a star for each name that the user chose."""
        named = shape == "training.evaluators"
        for key, value in section.items() if isinstance(section, dict) else ():
            child, child_shape = f"{path}.{key}".lstrip("."), f"{shape}.{'*' if named else key}".lstrip(".")
            if child == "training.export.data_type" and value and not _DATA_TYPE.fullmatch(str(value)):
                yield child, f"{dialect.name} has no such data type. Write bf16, fp16 or fp32."
            elif named or key in known.get(shape, ()) or (child == "batch" and isinstance(value, dict) and value):
                if child_shape in (*known, "training.evaluators", "batch"):
                    yield from visit(value, child, child_shape)
            else:
                yield child, f"{dialect.name} has no such key. Correct or remove it."

    found = dict(visit(document, "", ""))
    if dialect is not SPLIT and "hybrid_ssm" in str(document.get("type")):
        found["type"] = "Hybrids are now models of type gpt."
    if isinstance(pretrained := document.get("pretrained"), dict) and pretrained.get("load_config") == "architecture":
        found["pretrained.load_config"] = f"{dialect.name} has no `architecture` choice: use `model`."
    return found
