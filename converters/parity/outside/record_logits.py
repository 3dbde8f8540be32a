"""Record a checkpoint's logits with the code that it belongs to: Fast-LLM 0.2, 0.3 or 0.4, or transformers.

    python THIS_SCRIPT CHECKPOINT -o FILE

Run it as one process, where that code is installed. It uses a GPU if there is one. It needs nothing of blockport, and
runs no code from the checkpoint's folder. `blockport convert` and `blockport verify` take FILE as `--reference`.
"""

from __future__ import annotations

import argparse
import inspect
import json
import logging.handlers
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

# `blockport record` fills in the defaults of the arguments here, and the tokens and image sizes that it chose.
GIVEN: dict[str, Any] = {}

# Products in TF32 would be noisier than most faults. Compiled code computes the same, and takes minutes to start.
ENVIRONMENT = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "TRITON_F32_DEFAULT": "ieee",
    "TORCHDYNAMO_DISABLE": "1",
    "USE_HUB_KERNELS": "0",
    "HF_HUB_OFFLINE": "1",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "RANK": "0",
}
SHORTEST_SPAN, LONGEST_SPAN, EXTRA_TOKENS = 64, 1024, 16
PLACEHOLDER = -100
IMAGE_GRIDS = ((2, 3), (4, 2))


class CannotRunError(Exception):
    """The obstacle lies in this installation or machine, and says nothing about the checkpoint."""


class Transformers:
    name = "transformers"

    def __init__(self, folder: Path) -> None:
        self.folder, self.version = folder, import_module("transformers").__version__
        self.dtype = "float32"
        self.model: Any = None

    def load(self, device: str, dtype: str) -> dict[str, Any]:
        """Load the model, and return its settings."""
        torch, transformers = import_module("torch"), import_module("transformers")
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        if getattr(config, "use_mamba_kernels", False):
            config.use_mamba_kernels = False
        if hasattr(config, "_experts_implementation"):  # The default of version 5 refuses widths that are not aligned.
            config._experts_implementation = "eager"
        sees = getattr(getattr(config, "vision_config", None), "model_type", None) == "pixtral"
        auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        model, loading = auto.from_pretrained(
            self.folder,
            config=config,
            torch_dtype=getattr(torch, dtype),
            attn_implementation="eager",
            output_loading_info=True,
            trust_remote_code=False,
        )
        if problems := [f"{kind}: {sorted(map(str, names))}" for kind, names in loading.items() if names]:
            raise ValueError("; ".join(problems))
        self.model = model.to(device).eval()
        return dict(config.to_dict())

    def run(self, ids: Any, images: dict[str, Any]) -> list[Any]:
        """Return the logits of each prediction head."""
        return [self.model(input_ids=ids, use_cache=False, **images).logits]


class FastLLM:
    name = "Fast-LLM"

    def __init__(self, folder: Path, format_name: str, metadata: dict[str, Any]) -> None:
        self.folder, self.format_name, self.metadata = folder, format_name, metadata
        self.version = import_module("fast_llm").__version__
        self.model: Any = None
        # Version 0.2 honours max_window_layers only with flash attention, which it uses only in half precision.
        stored = dict(leaves(metadata.get("config", {})))
        self.dtype = stored.get("training_dtype", "float32") if stored.get("max_window_layers") else "float32"

    def _config_class(self) -> Any:
        models = import_module("fast_llm.models.auto")
        if self.metadata:
            name = self.metadata.get("model", "gpt")
            if hasattr(models, "model_registry"):
                return models.model_registry[name]
            return import_module("fast_llm.engine.multi_stage.config").FastLLMModelConfig.get_subclass(name)
        # A model that extends another inherits its formats, so base classes come first.
        classes = [each for each in vars(models).values() if isinstance(each, type)]
        for each in sorted(classes, key=lambda each: len(each.__mro__)):
            if any(known.name == self.format_name for known in getattr(each, "checkpoint_formats", ())):
                return each
        raise CannotRunError(f"neither it nor transformers knows the model type {self.format_name!r}")

    def load(self, device: str, dtype: str) -> dict[str, Any]:
        """Load the model, and return its settings."""
        config_class = self._config_class()
        checkpoints = import_module("fast_llm.engine.checkpoint.config")
        source = checkpoints.CheckpointLoadConfig(
            path=self.folder,
            format=config_class.get_checkpoint_format(self.format_name),
            load_config=checkpoints.ModelConfigType.model,
        )
        fields = dict(import_module("fast_llm.engine.distributed.config").DistributedConfig.fields())
        wanted = {"training_dtype": dtype, "compute_dtype": dtype, "use_cuda": device == "cuda"}
        updates: dict[Any, Any] = {("distributed", name): value for name, value in wanted.items() if name in fields}
        if self.metadata.get("model") == "multimodal":  # Training needs no image token, but running a model does.
            stated = self.metadata["config"]["base_model"].get("image_token_index")
            updates["base_model", "image_token_index"] = PLACEHOLDER if stated is None else stated
        mode = import_module("fast_llm.engine.multi_stage.config").StageMode.inference
        model_class = getattr(config_class, "get_huggingface_model_for_causal_lm_class", None)
        load = (model_class or config_class.get_huggingface_model_class)().from_pretrained
        parameters = inspect.signature(load).parameters
        if "updates" in parameters:
            on_cpu = {"use_cpu": device == "cpu"} if "use_cpu" in parameters else {}
            self.model = load(source, updates, mode=mode, **on_cpu)
        else:
            self.model = load(source, mode=mode, torch_dtype=dtype)
        # Experts that run in a loop cut up their gradient buffers too, which a model for inference lacks.
        for parameter in self.model.fast_llm_base_model.parameters():
            parameter.grad_buffer = parameter.detach().to("meta")
        base_model = self.model.config.fast_llm_config.base_model
        serialize = getattr(base_model, "to_dict", None) or base_model.to_serialized
        return dict(serialize(verbose=import_module("fast_llm.config").FieldVerboseLevel.debug))

    def run(self, ids: Any, images: dict[str, Any]) -> list[Any]:
        """Return the logits of each prediction head."""
        forward = getattr(self.model, "inner_forward", self.model.forward)
        if "return_all_prediction_heads" in inspect.signature(forward).parameters:
            return list(self.model(input_ids=ids, use_cache=False, return_all_prediction_heads=True).logits.unbind(-2))

        # Older versions return only the first head. Up to 0.3.0, they leave all of them among the batch's keywords.
        base_model, batches = self.model.fast_llm_base_model, []
        if hasattr(base_model, "preprocess_batch"):
            return [self.model(input_ids=ids, use_cache=False, return_dict=False, **images)[0]]
        preprocess = base_model.preprocess

        def keep(*arguments: Any, **keywords: Any) -> Any:
            batches.extend(preprocess(*arguments, **keywords))
            return batches

        base_model.preprocess = keep
        self.model(input_ids=ids, use_cache=False, return_dict=False)
        ((_, found),) = batches
        return [found[head_name(head)] for head in range(len(found)) if head_name(head) in found]


def head_name(head: int) -> str:
    return f"logits_{head}" if head else "logits"


def leaves(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from leaves(value) if isinstance(value, dict) else [(name, value)]


def find_code(folder: Path) -> Transformers | FastLLM:
    if (folder / "metadata.yaml").is_file():
        metadata = import_module("yaml").safe_load((folder / "metadata.yaml").read_bytes())
        return FastLLM(folder, metadata.get("format", metadata.get("checkpoint_type", "distributed")), metadata)
    if not (folder / "config.json").is_file():
        raise CannotRunError(f"{folder} has neither a metadata.yaml nor a config.json")
    model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
    transformers = import_module("transformers")
    if model_type in transformers.CONFIG_MAPPING:
        # Without these packages, transformers runs its own torch code, which needs no GPU and keeps to float32.
        for name in ("mamba_ssm", "causal_conv1d", "fla"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        return Transformers(folder)
    try:
        return FastLLM(folder, model_type, {})
    except ImportError:
        known = f"transformers {transformers.__version__} does not know the model type {model_type!r}"
        raise CannotRunError(f"{known}, and Fast-LLM is not installed") from None


def choose_tokens(settings: dict[str, Any]) -> list[int]:
    """Draw a sequence that is longer than the model's attention windows and scan chunks, up to a limit."""

    def numbers(*names: str) -> list[int]:
        return [value for name, value in leaves(settings) if name in names and type(value) is int and value > 0]

    spans = numbers("window_size", "sliding_window", "chunk_size", "mamba_chunk_size")
    length = max([SHORTEST_SPAN, *(span for span in spans if span <= LONGEST_SPAN)]) + EXTRA_TOKENS
    length = min([length, *numbers("n_positions", "max_position_embeddings", "num_position_embeddings")])
    torch = import_module("torch")
    drawn = torch.randint(min(numbers("vocab_size")), (length,), generator=torch.Generator().manual_seed(0))
    return list(drawn.tolist())


def choose_inputs(settings: dict[str, Any]) -> tuple[list[int], list[list[int]]]:
    """Return the tokens, and the sizes of the images whose tokens are among them."""
    if GIVEN.get("tokens"):
        return GIVEN["tokens"], GIVEN.get("image_sizes", [])
    words, stated = choose_tokens(settings), dict(leaves(settings))
    if "patch_height" not in stated and (settings.get("vision_config") or {}).get("model_type") != "pixtral":
        return words, []
    token, merged = stated["image_token_index"], settings.get("spatial_merge_size", 1)
    height, width = (merged * (stated.get(name) or stated["patch_size"]) for name in ("patch_height", "patch_width"))
    ids = [each for rows, columns in IMAGE_GRIDS for each in [token] * (rows * columns)]
    ids += [word for word in words[len(ids) :] if word != token]
    return ids, [[rows * height, columns * width] for rows, columns in IMAGE_GRIDS]


def draw_images(sizes: list[list[int]]) -> dict[str, Any]:
    if not sizes:
        return {}
    torch = import_module("torch")
    shape = (len(sizes), 3, *torch.tensor(sizes).amax(0).tolist())
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    # Every type that a model runs in holds these values exactly.
    return {"pixel_values": (16 * pixels).round() / 16, "image_sizes": torch.tensor(sizes)}


def compute(code: Transformers | FastLLM, device: str, dtype: str) -> dict[str, Any]:
    torch = import_module("torch")
    settings = code.load(device, dtype)
    tokens, sizes = choose_inputs(settings)
    ids, images = torch.tensor([tokens]), draw_images(sizes)
    given = {**images, "pixel_values": images["pixel_values"].to(device, getattr(torch, dtype))} if images else {}
    try:
        with torch.no_grad():
            heads = code.run(ids.to(device, copy=True), given)
    except Exception as error:
        if device == "cpu" and isinstance(code, FastLLM):
            raise CannotRunError(f"it failed on the CPU, and most of it needs a GPU ({describe(error)})") from error
        raise
    logits = {head_name(head): each.reshape(*ids.shape, -1) for head, each in enumerate(heads)}
    return {"input_ids": ids, **images, **{name: each.float().cpu().contiguous() for name, each in logits.items()}}


def record(arguments: argparse.Namespace, about: dict[str, str]) -> None:
    """Write the recording. `about` gets the facts of the run as they become known, so a failure can name them too."""
    code = find_code(arguments.checkpoint)
    about.update(code=code.name, version=code.version)
    torch = import_module("torch")
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise CannotRunError("its torch finds no GPU")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    about["device"] = f"cuda ({torch.cuda.get_device_name()})" if device == "cuda" else device

    # A large model does not fit on a GPU in float32, and some kernels take only half precision.
    dtypes = [arguments.dtype or code.dtype]
    dtypes += ["bfloat16"] * (device == "cuda" and dtypes == ["float32"] and not arguments.dtype)
    for dtype in dtypes:
        about["dtype"] = dtype
        try:
            tensors = compute(code, device, dtype)
            break
        except Exception as error:
            if dtype == dtypes[-1]:
                raise
            print(f"Trying {dtypes[-1]}, since {dtype} failed with {describe(error)}", file=sys.stderr)
        code.model = None
        import_module("gc").collect()

    partial = arguments.output.with_name(f".{arguments.output.name}.partial")
    try:
        partial.write_bytes(import_module("safetensors.torch").save(tensors, metadata=about))
        partial.replace(arguments.output)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise CannotRunError(f"{arguments.output} cannot be written ({error.strerror})") from error


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CannotRunError) else f"{type(error).__name__}: {error}"


def is_refusal(error: Exception) -> bool:
    """Tell an objection to the checkpoint from a lack of packages, memory or a working GPU."""
    lacks = ("out of memory", "allocate memory", "cuda error", "nvidia driver", "with cuda enabled", "dummy base class")
    ours = isinstance(error, (CannotRunError, ImportError, MemoryError))
    return not ours and not any(words in str(error).lower() for words in lacks)


def end_with_reader() -> None:
    """Write a line each second, and end the process once nobody reads them. A killed caller then frees the GPU."""
    try:
        while os.write(1, b"\n"):
            time.sleep(1)
    finally:
        os._exit(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, nargs="?", help="the checkpoint's folder")
    parser.add_argument("-o", "--output", type=Path, help="the safetensors file to write")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32, if it works")
    parser.set_defaults(**GIVEN)
    arguments = parser.parse_args()
    if not (arguments.checkpoint and arguments.output):
        parser.error("Name the checkpoint's folder, and the file to write with -o.")
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists. Remove it, or name another file.")
    if status_file := GIVEN.get("status_file"):
        threading.Thread(target=end_with_reader, daemon=True).start()
    os.environ.update(ENVIRONMENT)

    # Fast-LLM's errors only point to its log. The reason is in the error that it was handling, or else in that log.
    logged = logging.handlers.BufferingHandler(10_000)
    logged.setLevel(logging.ERROR)
    logging.getLogger("fast_llm").addHandler(logged)
    about: dict[str, str] = {}
    outcome: dict[str, Any] = {}
    try:
        record(arguments, about)
        print(f"Wrote {arguments.output}:", "{code} {version} on {device} in {dtype}.".format(**about))
    except Exception as error:
        traceback.print_exc()
        hidden = None if error.__suppress_context__ else error.__context__
        reasons = [describe(hidden)] if hidden else [each.getMessage() for each in logged.buffer]
        problem = " ".join([describe(error), *reasons])
        outcome = {"problem": problem, "refused": "dtype" in about and is_refusal(error)}
        print(f"Nothing was recorded. {problem}", file=sys.stderr)
    if status_file:
        Path(status_file).write_text(json.dumps({**about, **outcome}), encoding="utf-8")
    return int(bool(outcome))


if __name__ == "__main__":
    sys.exit(main())
