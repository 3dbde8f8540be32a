"""These functions find the sections of a config in the spelling of 0.3 or 0.4."""

from collections.abc import Iterator

from blockport.converters.core.draft import Draft

FIXED_BLOCK = "block"
"""The one block of a fixed decoder gets this name."""

EARLY_NAMES = {
    "embeddings_layer.hidden_size": "hidden_size",
    "output_layer.tied_weight": "tied_embedding_weight",
    "embeddings_layer": "embeddings",
    "output_layer": "head",
}
"""These keys were renamed between early and late 0.3. They must be moved in this order."""


def blocks(model: Draft) -> Iterator[tuple[str, Draft]]:
    decoder = model.section("decoder")
    if decoder.get("type") == "pattern" or (decoder.get("type") is None and "blocks" in decoder):
        named = decoder.section("blocks")
        return ((name, named.child(name)) for name in named)
    return iter([(FIXED_BLOCK, decoder.section("block"))])


def mixers(block: Draft) -> Iterator[Draft]:
    return (mixer for _, mixer in parts(block.child("mixer")))


def parts(mixer: Draft, prefix: str = "") -> Iterator[tuple[str, Draft]]:
    """Yield a mixer, and those inside it if it is stochastic, each with the prefix of its tensors."""
    yield prefix, mixer
    if mixer.get("type") == "stochastic":
        inner = mixer.section("mixers")
        for name in inner:
            yield from parts(inner.child(name), f"{prefix}mixers.{name}.")


def is_attention(mixer: Draft) -> bool:
    return bool(mixer.get("type", "attention") == "attention")


def walk(section: Draft, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Draft]]:
    """Yield every section whose keys are fields, which leaves out the mappings of names that users choose."""
    yield path, section
    for key, child in section.sections():
        if key in ("blocks", "mixers"):
            for name, named in child.sections():
                yield from walk(named, (*path, key, name))
        elif key not in ("losses", "sampling_weights"):
            yield from walk(child, (*path, key))
