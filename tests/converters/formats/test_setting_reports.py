"""What a report says became of a setting is true: each claim is tried by editing that setting in the source."""

import copy
import functools
import json

import pytest
import yaml

import blockport
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.output import UnfitError
from blockport.converters.core.report import Origin
from blockport.converters.formats import registry
from blockport.converters.formats.huggingface import reader
from blockport.converters.formats.huggingface.idle import with_idle_keys
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.operations.plan import without_moments
from blockport.converters.tensors.dtypes import FLOAT32
from blockport.converters.tensors.lazy import LazyTensor
from support.checkpoints import FIXTURES, Fixture, fixture

EVERY_FIXTURE = [
    Fixture(path.parent.relative_to(FIXTURES).as_posix()) for path in sorted(FIXTURES.glob("*/*/about.json"))
]
PUBLISHED = sorted((FIXTURES.parent / "public" / "hub-configs").glob("*.json"))
QWEN = {
    "model_type": "qwen2",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "max_window_layers": 2,
    "sliding_window": 16,
    "use_sliding_window": False,
}
OTHER_WORDS = {"rms_norm": "layer_norm", "layer_norm": "rms_norm", "silu": "relu", "gelu": "relu", "default": "none"}
REMOVED = object()
tried = set()


def another(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 or type(value)(1)
    return OTHER_WORDS.get(value, REMOVED) if isinstance(value, str) else REMOVED


def holder(section, path):
    """Return the mapping that has this dotted path, and the key in it."""
    if path in section:
        return section, path
    for key, child in section.items():
        if isinstance(child, dict) and path.startswith(f"{key}.") and (found := holder(child, path[len(key) + 1 :])):
            return found
    return None


class Source:
    """A config that can be read again with edits. `read` makes a checkpoint of such a document."""

    def __init__(self, document, read):
        self.document, self.read = document, read

    @staticmethod
    def find(document, path):
        model = document.get("config") or document.get("fast_llm_config") or {}
        roots = [model.get("base_model", {}), document.get("model_config", {}), model, document]
        return next((found for root in roots if (found := holder(root, path))), None)

    def edited(self, edits):
        document = copy.deepcopy(self.document)
        for path, value in edits.items():
            section, key = self.find(document, path)
            section[key] = value
            if value is REMOVED:
                del section[key]
        return self.read(document)


def from_folder(folder, scratch):
    name = next(
        name
        for name in ("metadata.yaml", "state_dict.safetensors.index.json", "config.json")
        if (folder / name).exists()
    )
    for path in folder.iterdir():
        if path.name != name:
            (scratch / path.name).symlink_to(path.absolute())
    text = (folder / name).read_text()
    whole = yaml.load(text, yaml.CSafeLoader) if name.endswith("yaml") else json.loads(text)

    def read(document):
        document = {**whole, "metadata": document} if "index" in name else document
        (scratch / name).write_text(
            yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False)
            if name.endswith("yaml")
            else json.dumps(document)
        )
        return without_moments(read_checkpoint(scratch))

    return Source(whole["metadata"] if "index" in name else whole, read)


def without_weights(document):
    family, keys = reader.family_of(document, "config.json"), reader.parse_keys(document, "config.json")
    config, trace = family.read(keys)
    tensors = {name: LazyTensor.constant(spec.shape, FLOAT32, 1) for name, spec in config.tensors().items()}
    checkpoint = Checkpoint(Origin(path="", format="huggingface", era=family.name), config, tensors, trace)
    carried = reader._carry(family, keys, None, complete=True)
    return with_idle_keys(carried, family, keys, checkpoint.config, trace).put_into(checkpoint)


def written(checkpoint, target):
    try:
        return registry.format_of(target).write(checkpoint.fork(), target)
    except UnfitError:
        return None


def outcome(output):
    """Return the config files, the headers, and how each tensor is made."""
    if output is None:
        return None
    files = output.arrange(output.tensors, 1 << 60)
    recipes = {name: (each.shape, each.sources(), each.operations()) for name, each in output.tensors.items()}
    return files.documents, [shard.metadata for shard in files.shards.values()], recipes


def with_effect(source, target, expected, edits):
    """Return the edits that alter the output. They are tried all at once, and in halves if that shows anything."""
    try:
        if not edits or outcome(written(source.edited(edits), target)) == expected():
            return []
    except blockport.BlockportError:
        if len(edits) == 1:  # No source can have this value, so it cannot reach an output.
            return []
    paths = list(edits)
    if len(paths) == 1:
        return paths
    halves = paths[: len(paths) // 2], paths[len(paths) // 2 :]
    return [
        path for half in halves for path in with_effect(source, target, expected, {key: edits[key] for key in half})
    ]


def false_claims(source):
    """Fixtures share most of their settings, so each distinct claim is tried once for each target."""
    checkpoint = source.edited({})
    false = []
    for target in (target for target in registry.targets() if target != "hf"):
        if (output := written(checkpoint, target)) is None:
            continue
        dropped = {}
        for change in output.settings.changes():
            claim = (target, *str(change.source).split(".")[-2:], bool(change.old), change.reason)
            if change.target is None and claim not in tried and source.find(source.document, change.source):
                tried.add(claim)
                dropped[change.source] = change
        # What is left out as the default is true if the source can leave it out too.
        edits = {path: REMOVED if "default" in each.reason else another(each.old) for path, each in dropped.items()}
        expected = functools.cache(functools.partial(outcome, output))
        false += [
            f"{target}: {path} = {dropped[path].old}: {dropped[path].reason}"
            for path in with_effect(source, target, expected, edits)
        ]
    return false


@pytest.mark.slow
@pytest.mark.parametrize("each", EVERY_FIXTURE, ids=str)
def test_a_dropped_setting_has_no_effect_on_any_output(each, tmp_path):
    false = false_claims(from_folder(each.checkpoint, tmp_path))
    assert not false, "\n".join(false)


def published(path):
    """Return the config with few layers and experts, since planning takes time for each."""
    document = json.loads(path.read_text()) if path else dict(QWEN)
    for key in ("hybrid_override_pattern", "layers_block_type", "layer_types", "hybrid_block_layout"):
        if document.get(key):
            document[key] = document[key][:8]
    document |= {
        key: min(document[key], 8) for key in ("num_hidden_layers", "n_layer", "n_routed_experts") if document.get(key)
    }
    if document.get("n_routed_experts"):
        document["num_experts_per_tok"] = 2
    return Source(document, without_weights)


@pytest.mark.parametrize("path", [None, *PUBLISHED], ids=lambda path: path.stem if path else "qwen2")
def test_a_dropped_key_of_a_published_config_has_no_effect(path):
    false = false_claims(published(path))
    assert not false, "\n".join(false)


@pytest.mark.parametrize("each", [None, *PUBLISHED, *EVERY_FIXTURE], ids=lambda each: getattr(each, "name", "qwen2"))
def test_a_number_that_is_said_to_become_a_key_moves_that_key(each, tmp_path):
    source = from_folder(each.checkpoint, tmp_path) if isinstance(each, Fixture) else published(each)
    checkpoint = source.edited({})
    for change in checkpoint.draft().changes():
        claim = (checkpoint.origin.era[:3], *(str(path).rpartition(".")[2] for path in (change.source, change.target)))
        if type(change.old) not in (int, float) or type(change.new) not in (int, float) or claim in tried:
            continue
        tried.add(claim)
        if change.target.startswith("(") or change.source == "pad_vocab_size_multiple":  # It only rounds.
            continue
        if not source.find(source.document, change.source):
            continue
        try:
            after = source.edited({change.source: another(change.old)}).draft()
        except blockport.BlockportError:
            continue
        assert after.get(change.target) != change.new, change


def test_settings_that_llama_fixes_or_renames_are_not_called_dropped(tmp_path):
    report = blockport.convert(fixture("legacy/rope_interleaved").checkpoint, tmp_path / "out", to="hf:llama")
    fates = {
        (change.source.removeprefix("transformer."), change.target) for change in report.config_changes if change.source
    }
    assert {("add_linear_biases", "attention_bias"), ("add_linear_biases", "mlp_bias")} <= fates
    assert {("gated", "(implied)"), ("normalization.type", "(implied)"), ("rotary.triton", "(tensors)")} <= fates


def test_a_window_that_no_layer_has_is_carried():
    changes = [change for change in without_weights(QWEN).draft().changes() if change.source == "sliding_window"]
    assert [change.target for change in changes] == ["(carried)"]


@pytest.mark.parametrize(
    ("edit", "ending"),
    [
        ({"quantization_config": {"bits": 4}}, "Convert the unquantised model instead."),
        ({"num_hidden_layers": "many"}, "Write a value of that kind."),
        ({"num_key_value_heads": 3}, "Correct this in the config, and try again."),
        ({"model_type": "bert"}, "Name a model of one of these types."),
    ],
)
def test_a_refusal_ends_with_what_to_do(edit, ending):
    with pytest.raises(blockport.BlockportError) as refusal:
        without_weights({**QWEN, **edit})
    assert str(refusal.value).endswith(ending)
