"""A zoo in the test's own process, for what needs no server."""

from blockport.service.zoo.commits import commit
from blockport.service.zoo.names import ModelName
from support.checkpoints import EXAMPLE


def store_example(zoo, model, **more_files):
    contents = {path.name: path.read_bytes() for path in EXAMPLE.iterdir()} | more_files
    with zoo.data.staging() as workspace:
        files = {name: workspace.stage([content]) for name, content in contents.items()}
        return commit(zoo, workspace, ModelName.parse(model), lambda *_: files, replacing=True)
