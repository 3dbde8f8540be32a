"""A partial config takes its architecture from `pretrained`. Its migration must set no key that it left unset."""

from blockport.converters.core.draft import Draft, Leaf


def keep_stated(section: Draft, *, names_blocks: bool = False, path: tuple[str, ...] = ()) -> None:
    """Remove every value that does not come from the source, except a `type` that its section needs."""
    if path[-1:] in ((), ("decoder",)):
        names_blocks = bool(section.sources("pattern", "block_pattern"))
    for key, node in list(section.tree.items()):
        if not isinstance(node, Leaf):
            keep_stated(section.child(key), names_blocks=names_blocks, path=(*path, key))
        if not (node.sources or key == "type" if isinstance(node, Leaf) else node):
            del section.tree[key]
    tag = section.node("type")
    if isinstance(tag, Leaf) and not tag.sources:
        says_more = len(section.tree) > 1
        needed = (
            (says_more and (path[-1:] == ("initialization",) or path[-2:-1] == ("losses",) or tag.value == "pattern"))
            or (names_blocks and path[-1:] == ("mixer",))
            or path == ("ssm",)
        )
        if not needed:
            del section.tree["type"]
