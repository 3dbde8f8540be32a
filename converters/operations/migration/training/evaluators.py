"""This module migrates validation and the test phase to 0.4's evaluators, which read the dataset of their own name."""

from itertools import chain, count

from blockport.converters.core.draft import Draft, Leaf
from blockport.converters.operations.migration.training.config import TrainingConfig, drop_if_empty
from blockport.converters.operations.migration.training.datasets import give_tokenizer

_EVALUATORS = "training.evaluators"


def flatten_evaluators(config: TrainingConfig) -> None:
    """Bring every older spelling under `training.evaluators`. Each keeps its `dataset_name` for now."""
    settings = config.settings
    for path in ("training.validation", "training.evaluations"):
        drop_if_empty(settings, path)
    old = settings.detach("training.evaluations") if "training.evaluations" in settings else settings.new()
    if "training.validation" in settings:
        validation = settings.detach("training.validation")
        # Fast-LLM's docs once put a dataset's name under `validation`, as `evaluations` has it.
        if len(list(validation.sections())) == len(validation.tree) and "evaluator" not in validation:
            old.tree |= {name.lower(): section for name, section in validation.tree.items()}
        else:
            old.put("validation", validation)
    for name in old:
        evaluator = settings.section(_EVALUATORS).child(name)
        evaluator.default("type", "loss", "An evaluator now names its type.")
        evaluator.merge(old.child(name))

    if isinstance(settings.node(f"{_EVALUATORS}.interval"), Leaf):  # The docs once left out the evaluator's name.
        nameless = settings.detach(_EVALUATORS)
        settings.section(_EVALUATORS).tree[nameless.typed("evaluator.dataset_name", str, "validation")] = nameless.tree
    for _, evaluator in _evaluators(settings):
        if "evaluator" in evaluator:
            evaluator.merge(evaluator.detach("evaluator"))
        if not _is_loss(evaluator):
            give_tokenizer(config, evaluator)
        elif config.is_old and evaluator.get("interval") and not evaluator.get("iterations"):
            evaluator.drop("interval", "Without iterations there is nothing to run, and 0.4 would crash on it.")
    _migrate_test_phase(config)


def datasets_in_use(settings: Draft) -> list[str]:
    enabled = ((name, each) for name, each in _evaluators(settings) if _is_loss(each) and each.get("interval"))
    return ["training", *(each.typed("dataset_name", str, name) for name, each in enabled)]


def name_datasets(config: TrainingConfig) -> None:
    """Give each loss evaluator a dataset under its own name, which must be in lower case and not `training`."""
    settings = config.settings
    datasets = settings.section("data.datasets") if settings.get("data.datasets") else settings.new()
    borrowed = set()
    for name, evaluator in _evaluators(settings):
        if not _is_loss(evaluator):
            continue
        dataset = evaluator.typed("dataset_name", str, name)
        new = _free_name(name, dataset, settings.section(_EVALUATORS), datasets)
        if new != name:
            named = settings.section(_EVALUATORS).tree
            named[new] = named.pop(name)
            config.log.warn(f"The evaluator `{name}` is now called `{new}`, and so are its metrics.")
        reason = "An evaluator now reads the dataset that has its own name."
        if dataset not in datasets.tree:
            if evaluator.get("interval") and (datasets.tree or new != dataset):
                config.to_do[f"{_EVALUATORS}.{new}"] = (
                    f"The config does not define its dataset, `{dataset}`. Define it as data.datasets.{new}."
                )
        elif new != dataset:
            datasets.tree[new] = datasets.child(dataset).copy().tree
            borrowed.add(dataset)
        evaluator.drop("dataset_name", reason)
    for dataset in borrowed - {"training", *(name for name, each in _evaluators(settings) if _is_loss(each))}:
        del datasets.tree[dataset]


def _evaluators(settings: Draft) -> list[tuple[str, Draft]]:
    return list(settings.section(_EVALUATORS).sections()) if settings.get(_EVALUATORS) else []


def _is_loss(evaluator: Draft) -> bool:
    return bool(evaluator.get("type", "loss") == "loss")


def _free_name(name: str, dataset: str, evaluators: Draft, datasets: Draft) -> str:
    candidates = chain([name, dataset], (f"{name}_{number}" for number in count(2)))
    return next(
        each
        for each in map(str.lower, candidates)
        if each != "training"
        and (each == name or each not in evaluators.tree)
        and (each == dataset or each not in datasets.tree)
    )


def _migrate_test_phase(config: TrainingConfig) -> None:
    settings, key = config.settings, "training.test_iters"
    iterations = settings.count(key, 0, least=0)
    steps = settings.count("training.train_iters", 0, least=0) if iterations else 0
    defined = {name.lower() for name in settings.section("data.datasets")} if settings.get("data.datasets") else None
    if steps and (defined is None or "test" in defined):
        evaluators = settings.section(_EVALUATORS)
        name = _free_name("test", "test", evaluators, settings.new()) if "test" not in evaluators else "final_test"
        evaluator = evaluators.child(name)
        evaluator.set("type", "loss", "The test phase is now an evaluator.")
        evaluator.set("interval", steps, "It runs once, after the last of the train_iters steps.")
        evaluator.set("iterations", iterations, None, settings.sources(key))
        evaluator.set("dataset_name", "test")
        config.log.warn(
            f"0.4 has no test phase. The evaluator `{name}` takes its place: it scores {iterations} batches of the "
            f"test dataset after step {steps}, and logs them as an evaluation. If you change train_iters, change its "
            "interval too."
        )
    elif iterations:
        lacking = "test dataset" if steps else "train_iters"
        config.log.warn(
            f"0.4 has no test phase, and with no {lacking} no evaluator can take its place, so {key} is dropped. "
            "To score a test set, add it to data.datasets and add an evaluator of the same name."
        )
    settings.drop(key, "0.4 has no test phase.")
