"""This part of planning a batch runs in a child process, so it imports no web framework and no database."""

from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.operations.batch.targets import targets_that_fit
from blockport.converters.operations.options import ConvertOptions


def fitting_targets(source: Source, options: ConvertOptions) -> list[str]:
    return targets_that_fit(read_checkpoint(source, options), options)
