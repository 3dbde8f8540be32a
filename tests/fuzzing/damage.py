"""Damage that is dictated by a string of bytes, which a fuzzer or a seeded generator supplies."""

import copy

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 64, 4096, 4097, 65536, 10**6, 10**9, 2**31 - 1, 2**63, 10**30),
    *(0.0, 0.5, -0.5, 1e-300, 1e300, float("inf"), float("nan")),
    *("", "x", "1", "a.b", "../x", "/", "é", "\0", "\ud800", "{0}", "%s", "x" * 300),
    *([], {}, [[]], [None], [0, 1], [-1], [10**9], ["x"], [{}], {"type": "x"}, {"type": None}, {"x": {}}, {"": 1}),
]


class Choices:
    """When the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._data, self._position = data, 0

    def take(self, count):
        self._position += count
        return self._data[self._position - count : self._position]

    def below(self, limit):
        return int.from_bytes(self.take(1 if limit <= 256 else 3), "little") % limit

    def among(self, options):
        return options[self.below(len(options))]


def _places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from _places(value)


def vocabulary(documents):
    """Every key with a value that it has somewhere, so that damage can make sense to a reader."""
    found = {
        (key, repr(node[key])): node[key] for each in documents for node, key in _places(each) if isinstance(key, str)
    }
    return [(key, value) for (key, text), value in found.items() if len(text) < 400 and "/" not in key]


def damage_values(document, choices, known=(), skip=()):
    """Sections in `skip` are long lists of tensors, which would take most of the damage."""
    document = copy.deepcopy(document)
    for _ in range(1 + choices.below(3)):
        skipped = [node[key] for node, key in _places(document) if key in skip]
        if not (places := [place for place in _places(document) if not any(place[0] is each for each in skipped)]):
            break
        node, key = choices.among(places)
        match choices.below(6):
            case 0:
                del node[key]
            case 1:
                other, name = choices.among(places)
                node[key] = copy.deepcopy(other[name])
            case 2 if type(node[key]) is int:
                node[key] = choices.among([node[key] + 1, node[key] - 1, node[key] * 2, node[key] // 2, -node[key]])
            case 3 if known and isinstance(node, dict):
                name, value = choices.among(known)
                node[name] = copy.deepcopy(choices.among([value, value, choices.among(ODD_VALUES)]))
            case 4 if alike := [value for name, value in known if name == key]:
                node[key] = copy.deepcopy(choices.among(alike))
            case _:
                node[key] = copy.deepcopy(choices.among(ODD_VALUES))
    return document


def damage_bytes(content, choices):
    content = bytearray(content)
    for _ in range(1 + choices.below(4)):
        start, length = choices.below(len(content) + 1), choices.among([1, 1, 2, 4, 8, 40])
        match choices.below(6):
            case 0:
                del content[start : start + length]
            case 1:
                content[start:start] = choices.take(length)
            case 2:
                content[start : start + length] = choices.among([b"\0", b"\xff", b"7", b" "]) * length
            case 3:
                origin = choices.below(len(content) + 1)
                content[start:start] = content[origin : origin + length]
            case 4 if length == 40:
                del content[start:]
            case _:
                content[start : start + length] = choices.take(length)
    return bytes(content)
