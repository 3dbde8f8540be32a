"""Each target damages something sound and gives it to a parser, which may accept it or raise a BlockportError."""

import contextlib
import functools
import io
import json
import struct
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import lz4.frame
import safetensors
import torch
import torch.distributed.checkpoint as dcp
import yaml

import blockport
from blockport.converters.containers.registry import read_container
from blockport.converters.containers.safetensors import read_header
from blockport.converters.formats import registry
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import LocalSource
from blockport.converters.tensors.compare import read_strips
from blockport.service.http.bodies import as_file
from blockport.service.hub import xet_format
from blockport.service.infra.limits import Limits
from blockport.service.zoo.names import clean_path
from blockport.service.zoo.uploads.archives import unpack
from blockport.service.zoo.uploads.form import read_form
from fuzzing.damage import Choices, damage_bytes, damage_values, vocabulary
from support.checkpoints import EXAMPLE, FIXTURES, ROOT

_INDEXES = ("state_index", "weight_map")
_YAML = {"Loader": yaml.CSafeLoader}
_KEPT = tempfile.TemporaryDirectory(prefix="blockport-fuzz-")


def _load(path):
    return yaml.load(path.read_text(), **_YAML) if path.suffix == ".yaml" else json.loads(path.read_text())


@functools.cache
def _exports():
    """The types of which there is no fixture."""
    attention = {"type": "attention", "heads": 4, "head_groups": 2, "rotary": {"type": "default"}}
    mlp, norm = {"intermediate_size": 16, "gated": True}, {"type": "rms_norm"}
    blocks = [
        {"mixer": attention, "mlp": mlp},
        {"mixer": attention, "mlp": mlp | {"type": "moe", "experts": 3, "experts_per_token": 2}},
        {"mixer": {"type": "mamba"}},
        {"mixer": {"type": "ssd", "head_size": 8}},
    ]
    for number, block in enumerate(blocks):
        config = {"hidden_size": 16, "embeddings": {"vocab_size": 24}, "add_linear_biases": False, "num_blocks": 2}
        config |= {"blocks": {"only": block | {"normalization": norm}}, "head": {"normalization": norm}}
        blockport.init(config, native := Path(_KEPT.name, str(number)), max_shard_size=3000)
        for target, fit in blockport.inspect(native).targets.items():
            if fit.fits and target.startswith("hf:"):
                blockport.convert(native, f"{native}-{target[3:]}", to=target, max_shard_size=3000)
    return sorted(Path(_KEPT.name).iterdir())


@functools.cache
def _documents(name, distributed=False):
    folders = [EXAMPLE, *sorted(FIXTURES.glob("*/*/checkpoint")), *(_exports() if name.endswith(".json") else ())]
    paths = [each / name for each in folders if (each / name).exists() and any(each.glob("rank_*")) == distributed]
    documents = {path: _load(path) for path in paths}
    return list(documents.items()), vocabulary(documents.values())


def _with_file(path, content, scratch):
    """A checkpoint in which one file is replaced."""
    (folder := scratch / "source").mkdir()
    for each in path.parent.iterdir():
        (folder / each.name).write_bytes(content) if each == path else (folder / each.name).symlink_to(each)
    return folder


def _dump(document, name):
    text = json.dumps(document) if name.endswith(".json") else yaml.dump(document, sort_keys=False)
    return text.encode()


def _checkpoint(name, skip, distributed, choices, scratch):
    documents, known = _documents(name, distributed)
    path, document = choices.among(documents)
    source = _with_file(path, _dump(damage_values(document, choices, known, skip), name), scratch)
    code_date = choices.among([None, None, "2025-03-01", "2025-09-20", "2026-07-01"])
    if choices.below(4):
        blockport.convert(source, scratch / "out", to=choices.among(list(registry.targets())[:6]), code_date=code_date)
        try:
            read_checkpoint(scratch / "out")
        except blockport.BlockportError as error:
            raise AssertionError(f"Our own output is refused: {error}") from error
    else:
        blockport.inspect(source, code_date=code_date).model_dump_json()


def header(choices, scratch):
    """What we accept, the library must read in the same way."""
    entries = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "BF16", "shape": [4], "data_offsets": [24, 32]},
        "c": {"dtype": "U8", "shape": [0, 5], "data_offsets": [32, 32]},
        "d": {"dtype": "I64", "shape": [], "data_offsets": [32, 40]},
    }
    by_value = choices.below(2)
    text = json.dumps(damage_values(entries, choices, vocabulary([entries])) if by_value else entries).encode()
    content = struct.pack("<Q", len(text)) + text + bytes(40)
    (path := scratch / "file").write_bytes(content := content if by_value else damage_bytes(content, choices))
    ours = {name: list(tensor.shape) for name, tensor in read_header(LocalSource(path)).tensors.items()}
    assert ours == {name: tensor["shape"] for name, tensor in safetensors.deserialize(content)}


@functools.cache
def _torch_saves():
    """A zip, a file from before PyTorch 1.6, and the two files of a distributed checkpoint."""
    with tempfile.TemporaryDirectory() as name:
        state, folder = {"a": torch.arange(6.0).view(2, 3).T, "b": torch.ones(2, 4).bfloat16()[:, ::2]}, Path(name)
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, checkpoint_id=folder, no_dist=True)
        torch.save(state, folder / "new.bin")
        torch.save(state, folder / "old.bin", _use_new_zipfile_serialization=False)
        return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def pytorch(choices, scratch):
    """What we accept, we must also be able to read."""
    chosen = choices.among(list(_torch_saves()))
    for name, content in _torch_saves().items():
        (scratch / name).write_bytes(damage_bytes(content, choices) if name == chosen else content)
    for tensor in read_container(
        LocalSource(scratch / chosen if chosen.endswith(".bin") else scratch)
    ).tensors.values():
        list(read_strips(tensor))


def config_text(choices, scratch):
    path = choices.among(
        [ROOT / "examples/legacy-training.yaml", ROOT / "examples/hybrid.yaml", EXAMPLE / "metadata.yaml"]
    )
    if choices.below(2):
        content = damage_bytes(path.read_bytes(), choices)
    else:
        content = _dump(damage_values(_load(path), choices, _documents("metadata.yaml")[1], _INDEXES), path.name)
    (scratch / "config.yaml").write_bytes(content)
    blockport.migrate_config(scratch / "config.yaml", to=choices.among(list(registry.targets())[:4])).model_dump_json()


@functools.cache
def _archives():
    files, found = {"a/config.json": b"{}", "é/" + "long" * 40: bytes(range(256)) * 3}, []
    for mode, format_ in [
        ("w", tarfile.PAX_FORMAT),
        ("w", tarfile.GNU_FORMAT),
        *((f"w:{x}", 1) for x in ("gz", "bz2", "xz")),
    ]:
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode, format=format_) as tar:
            for name, content in files.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
        found.append(buffer.getvalue()[:4608])
    for method, wide in [(zipfile.ZIP_STORED, False), (zipfile.ZIP_DEFLATED, False), (zipfile.ZIP_DEFLATED, True)]:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as packed:
            for name, content in files.items():
                (member := zipfile.ZipInfo(name)).compress_type = method
                with packed.open(member, "w", force_zip64=wide) as file:
                    file.write(content)
        found.append(buffer.getvalue())
    # Deflate64 reads these short streams as Deflate does, so only the method's number differs.
    return [*found, found[-2].replace(b"\x08\x00\x00\x00\x21", b"\x09\x00\x00\x00\x21")]


def _with_checksums(tar):
    """Or no damage to a header would get past the first check."""
    blocks = [bytearray(tar[start : start + 512]) for start in range(0, len(tar), 512)]
    for block in (block for block in blocks if block[257:262] == b"ustar"):
        block[148:156] = b"%06o\0 " % (sum(block) - sum(block[148:156]) + 256)
    return b"".join(blocks)


def archive(choices, scratch):
    limits, size = Limits(max_unpacked_size=10**6, max_files=100), 0

    def add(name, blocks):
        nonlocal size
        clean_path(name)
        for block in blocks:
            limits.check("max_unpacked_size", size := size + len(block))

    content = _with_checksums(damage_bytes(choices.among(_archives()), choices))
    unpack("upload.tar", as_file(iter([content])), scratch, limits, add)


def form(choices, scratch):
    body = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a b"\r\n\r\ncontent\r\n' * 2 + b"--x--\r\n"
    kind, content = b"multipart/form-data; boundary=x", damage_bytes(body, choices)
    kind = (kind if choices.below(4) else damage_bytes(kind, choices)).decode("latin-1")
    step = 1 + choices.below(64)
    for part in read_form(kind, (content[start : start + step] for start in range(0, len(content), step))):
        b"".join(part.content)


def xet(choices, scratch):
    if choices.below(2):
        records = [b"HFRepoMetaData".ljust(48, b"\0"), struct.pack("<32sII8x", b"f", 3 << 30, 1)]
        records += [struct.pack("<32s4xIII", b"x", 9, 0, 2), bytes(48), bytes(48), b"\xff" * 48]
        list(xet_format.read_shard(io.BytesIO(damage_bytes(b"".join(records), choices))))
        return
    plain = bytes(range(50)) * 4
    chunks = [(0, plain), (1, lz4.frame.compress(plain)), (2, lz4.frame.compress(plain))]
    sound = b"".join(struct.pack("<II", len(data) << 8, len(plain) << 8 | scheme) + data for scheme, data in chunks)
    xorb = io.BytesIO(damage_bytes(sound, choices))
    for chunk in xet_format.read_chunks(xorb, [0], 0, len(chunks)):
        xet_format.unpack(chunk)


TARGETS = {
    "header": header,
    "index": functools.partial(_checkpoint, "model.safetensors.index.json", (), False),
    "metadata": functools.partial(_checkpoint, "metadata.yaml", _INDEXES, False),
    "shards": functools.partial(_checkpoint, "metadata.yaml", _INDEXES, True),
    "config": functools.partial(_checkpoint, "config.json", _INDEXES, False),
    "pytorch": pytorch,
    "config_text": config_text,
    "archive": archive,
    "form": form,
    "xet": xet,
}


def attempt(name, data):
    """Whether the input was accepted."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(blockport.BlockportError):
        TARGETS[name](Choices(data), Path(scratch))
        return True
    return False
