"""`blockport generate` continues a text with a checkpoint."""

from typing import Annotated

import typer

from blockport.cli import options
from blockport.errors import UsageError, require_torch


def generate(
    source: options.Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="Stop after this many tokens.")] = 64,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", help="Sample within this much probability.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt through the chat template.")] = False,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="SRC", help="A folder with the tokenizer, if the checkpoint has none.")
    ] = None,
    adapter: options.Adapter = None,
    device: options.Device = "cpu",
    dtype: Annotated[str, typer.Option(metavar="D", help="The type to compute in.")] = "float32",
    code_date: options.CodeDate = None,
    config: options.Config = None,
) -> None:
    """Continue a text, using the checkpoint's tokenizer."""
    require_torch("Generating")
    from blockport.converters.io.documents import is_text

    if not is_text(prompt):
        raise UsageError("The prompt has bytes that are not Unicode. Retype it, or set the terminal to UTF-8.")
    from blockport.converters.core.options import ReadOptions
    from blockport.converters.formats.reading import config_document
    from blockport.converters.runtime.text import TextModel

    reading = ReadOptions.parse(code_date=code_date, source_config=config_document(config))
    model = TextModel.open(source, tokenizer=tokenizer, adapter=adapter, device=device, dtype=dtype, reading=reading)
    pieces = model.stream(
        prompt, chat=chat, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    print("" if chat else prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
