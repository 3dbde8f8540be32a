"""A toy format: `toy.json` holds the config, and `toy.safetensors` holds the tensors under upper-case names."""

from collections.abc import Mapping

from blockport.converters.containers.folder import read_tensors, side_files
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.format import Format, Target
from blockport.converters.core.output import Files, Output, Shard, UnfitError
from blockport.converters.core.report import Origin
from blockport.converters.core.settings import trace_native
from blockport.converters.core.table import Table
from blockport.converters.formats.native import parse_carried, parse_config
from blockport.converters.io.documents import dump_json, read_document

CONFIG, WEIGHTS = "toy.json", "toy.safetensors"


def tensor_table(config):
    """Link each stored name to its native one. The same table serves reading and writing."""
    table = Table(config)
    for name in config.tensors():
        table.add(name.upper(), name)
    return table


class ToyFormat(Format):
    config_files = (CONFIG,)
    targets: Mapping[str, Target] = {"toy": Target("One file of weights, whose names are in capitals.")}

    def read(self, folder, names, options):
        path = folder / CONFIG
        document = read_document(path)
        config = parse_config(document, path)
        stored = read_tensors(folder, [WEIGHTS])
        others, dropped = side_files(folder, {CONFIG, WEIGHTS})
        return Checkpoint(
            origin=Origin(path=str(folder), format="toy", era="1"),
            config=config,
            tensors=tensor_table(config).restore(stored, path),
            trace=trace_native(config, str(path)),
            stored=stored,
            side_files=others,
            dropped=dropped,
            carried=parse_carried(document, path),
        )

    def write(self, checkpoint, target):
        config = checkpoint.config
        if config.prediction_blocks:
            raise UnfitError(["toy has no place for extra prediction heads"])
        text = dump_json({**config.model_dump(), "carried": checkpoint.carried})

        def arrange(tensors, max_shard_size):
            return Files({WEIGHTS: Shard(tensors, {})}, {CONFIG: text.encode()})

        return Output(checkpoint, checkpoint.draft(), tensor_table(config).export(checkpoint.tensors), arrange)
