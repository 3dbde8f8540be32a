"""This file lets transformers run a blockport model where blockport is not installed.

`blockport convert --standalone` made it from blockport's own modules, whose source is in `SOURCES` below. They are
imported from there, under a package name of their own. blockport is under the Apache License, version 2.0.
"""

import sys
from importlib import import_module
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path
from types import ModuleType


class Importer(MetaPathFinder, InspectLoader):
    def __init__(self, package: str, sources: dict[str, str]) -> None:
        """The keys of `sources` are paths in the package, such as `model/cache.py`."""
        self.sources = sources
        names = {path: f"{package}/{path}".removesuffix(".py").removesuffix("/__init__") for path in sources}
        self.paths = {name.replace("/", "."): path for path, name in names.items()}
        self.standalone_file = Path(__file__).read_bytes()
        """`save_pretrained` writes this."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in self.paths else None

    def is_package(self, name: str) -> bool:
        return self.paths[name].endswith("__init__.py")

    def get_source(self, name: str) -> str:
        return self.sources[self.paths[name]]

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = __file__  # transformers opens the file that defines a model.
        name = module.__name__
        exec(compile(self.get_source(name), f"{__file__}/{self.paths[name]}", "exec"), vars(module))


def import_classes(package: str, sources: dict[str, str]) -> dict[str, type]:
    if package not in sys.modules:
        sys.meta_path.insert(0, Importer(package, sources))
    classes = import_module(f"{package}.model.pretrained")
    return {name: getattr(classes, name) for name in classes.__all__}
