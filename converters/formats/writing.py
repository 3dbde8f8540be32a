"""This module asks the formats to write a checkpoint, and finds the targets that can hold it."""

from dataclasses import replace

from blockport.converters.containers.foreign import is_optimizer_state
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.display import some
from blockport.converters.core.format import FitCheck, Format, Target
from blockport.converters.core.option_names import option
from blockport.converters.core.output import Output, UnfitError
from blockport.converters.core.report import TargetFit
from blockport.converters.formats import native, registry
from blockport.errors import UnsupportedTargetError


def make_output(checkpoint: Checkpoint, target: str) -> Output:
    """Express a checkpoint as a target stores it. A refusal names the targets that would fit."""
    chosen = registry.format_of(target)
    try:
        _check_contents(checkpoint, chosen.targets[target])
        output = chosen.write(checkpoint.fork(), target)
    except UnfitError as error:
        obstacles = "; ".join(error.obstacles[:5]) + ("; and more" if len(error.obstacles) > 5 else "")
        raise UnsupportedTargetError(
            f"{target} cannot hold this model: {obstacles}. {_alternatives(checkpoint)}"
        ) from None
    if checkpoint.config.vision_encoder:
        # This module takes long to import, and text models do without it.
        from blockport.converters.formats.huggingface.vision.processor import warn_of_mismatches

        warn_of_mismatches(checkpoint, output.checkpoint)
    return output


def reserved_names(target: str) -> set[str]:
    """Return the names that a side file must not take, because the output would then be read as something else."""
    names: set[str] = set()
    for each in registry.formats():
        names.update(each.config_files)
        if target in each.targets:
            break
    return names


def fit_targets(checkpoint: Checkpoint, *, keep_optimizer: bool = False) -> dict[str, TargetFit]:
    """Say of every target whether it can hold the model. A target that needs the optimizer's state always gets it."""
    weights = checkpoint if keep_optimizer else replace(checkpoint, moments={})
    checks: dict[tuple[Format, bool], FitCheck] = {}
    fits = {}
    for name, target in registry.targets().items():
        chosen, whole = registry.format_of(name), target.optimizer == "required"
        source = checkpoint if whole else weights
        if (chosen, whole) not in checks:
            checks[chosen, whole] = chosen.fit_check(source)
        try:
            _check_contents(source, target)
            model_type = checks[chosen, whole](name)
            fits[name] = TargetFit(fits=True, obstacles=[], model_type=model_type, runs_in=runs_in(name, model_type))
        except UnfitError as error:
            fits[name] = TargetFit(fits=False, obstacles=error.obstacles)
    return fits


def runs_in(target: str, model_type: str | None) -> str | None:
    """Say where an output runs. A target that chooses among types, as `hf` does, runs where its choice does."""
    if model_type == native.MODEL_TYPE:
        target = model_type
    targets = registry.format_of(target).targets
    return targets.get(f"{target}:{model_type}", targets[target]).runs_in


def why_no_moments(checkpoint: Checkpoint) -> str | None:
    """Explain why an optimizer state that the source has was not read. The answer is None if it shows none."""
    if checkpoint.why_no_moments:
        return checkpoint.why_no_moments
    files = [*(item.name for item in checkpoint.dropped if item.tensor is None), *checkpoint.side_files]
    if places := sorted({name.partition("/")[0] for name in files if is_optimizer_state(name)}):
        return f"blockport cannot read the optimizer state in {some(places)}"
    return None


def _check_contents(checkpoint: Checkpoint, target: Target) -> None:
    if checkpoint.config.vision_encoder and not target.vision:
        alone = f"which {option('text_only')} takes out"
        raise UnfitError([f"it has a vision encoder, and the format holds only a language model, {alone}"])
    if checkpoint.moments and target.optimizer == "never":
        raise UnfitError(["the format holds no optimizer state"])
    if not checkpoint.moments and target.optimizer == "required":
        raise UnfitError([why_no_moments(checkpoint) or "it has no optimizer state to resume from"])


def _alternatives(checkpoint: Checkpoint) -> str:
    fitting = {name: fit for name, fit in fit_targets(checkpoint, keep_optimizer=True).items() if fit.fits}
    if not fitting:
        return (
            f"No format fits with the optimizer state. Convert the weights alone, without {option('keep_optimizer')}."
        )
    caveats = "".join(
        f" Users of the {name} output will need blockport installed, unless it is standalone."
        for name, fit in fitting.items()
        if fit.model_type == native.MODEL_TYPE
    )
    return f"Formats that fit: {', '.join(fitting)}.{caveats} Choose one of these formats."
