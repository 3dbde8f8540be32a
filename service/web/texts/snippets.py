"""This module writes the code snippets that show how to load a revision from this server."""

from blockport.converters.core.options import read_options
from blockport.converters.formats.huggingface.families import STOCK
from blockport.service.zoo.schemas import Revision

_TOKEN = '"${BLOCKPORT_TOKEN:-$HF_TOKEN}"'
"""A reader who has not set the first variable keeps the second as it is."""


def loading_snippets(revision: Revision, shown: str, endpoint: str, *, needs_token: bool) -> dict[str, str]:
    """Return the snippets by their titles. `shown` is the tag or id that the reader chose."""
    pinned = shown != "main"
    name = f"{revision.model}@{shown}" if pinned else revision.model
    setup = f"export HF_ENDPOINT={endpoint}" + (f" HF_TOKEN={_TOKEN}" if needs_token else "")
    pull = f"blockport pull {name} {revision.model.partition('/')[2]} --server {endpoint}"
    found = revision.architecture
    if found is None:
        return {"Copy the files": pull}

    if found.format == "blockport" or found.era in STOCK:
        arguments = f'"{revision.model}"' + (f', revision="{shown}"' if pinned else "")
        code = "import blockport.transformers\n" if found.format == "blockport" else ""
        code += "from transformers import AutoModelForCausalLM\n\n"
        code += f"model = AutoModelForCausalLM.from_pretrained({arguments})"
    else:
        options = "".join(f', {key}="{value}"' for key, value in read_options(revision).stated().items())
        code = f'import blockport\n\nmodel = blockport.load("hf://{name}"{options})'
    return {"Point your tools here": setup, "Load it in Python": code, "Or copy the files": pull}
