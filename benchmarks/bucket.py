"""Measure each way in which the service reads a bucket, with latency added, against a plain streamed read.

    python benchmarks/bucket.py [--megabytes 512] [--milliseconds 20]

BLOCKPORT_BUCKET and BLOCKPORT_S3_* must name a bucket that is served over plain HTTP on this machine. The script
reaches it through a proxy that delays each request, and removes what it has written.
"""

import argparse
import multiprocessing
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import lz4.frame
import numpy as np
from harness import describe_machine, scratch

from blockport.converters.io.files import Extent, SourceFile
from blockport.converters.tensors.compare import read_strips
from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT32
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.sequence import read_content
from blockport.service.hub.xet import Session
from blockport.service.hub.xet_format import Segment
from blockport.service.storage.bucket.blobs import BucketBlobs
from blockport.service.storage.bucket.client import Bucket
from blockport.service.storage.bucket.parts import BucketParts

MIB = 2**20
PIECE = 64 * MIB
CHUNK = 2**16


def relay(source: socket.socket, sink: socket.socket, before_sending: Callable[[], object]) -> None:
    buffer = memoryview(bytearray(MIB))
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while count := source.recv_into(buffer):
            before_sending()
            sink.sendall(buffer[:count])
        sink.shutdown(socket.SHUT_WR)


def run_proxy(listener: socket.socket, address: tuple[str | None, int], seconds: float) -> None:
    def delay(answered: threading.Event) -> None:
        if answered.is_set():  # These bytes begin a request.
            answered.clear()
            time.sleep(seconds)

    while True:
        client, store, answered = listener.accept()[0], socket.create_connection(address), threading.Event()
        answered.set()
        threading.Thread(target=relay, args=(client, store, partial(delay, answered))).start()
        threading.Thread(target=relay, args=(store, client, answered.set)).start()


@contextmanager
def delayed_bucket(seconds: float) -> Iterator[Bucket]:
    endpoint = urlsplit(os.environ["BLOCKPORT_S3_ENDPOINT"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = (listener, (endpoint.hostname, endpoint.port), seconds)
        multiprocessing.Process(target=run_proxy, args=arguments, daemon=True).start()
        url = f"{os.environ['BLOCKPORT_BUCKET']}/benchmark-{secrets.token_hex(8)}"
        settings = (os.environ.get(f"BLOCKPORT_S3_{name}") for name in ("REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
        region, key_id, secret = settings
        bucket = Bucket(url, f"http://127.0.0.1:{listener.getsockname()[1]}", region, key_id, secret)
        try:
            yield bucket
        finally:
            bucket.delete(path for path, _ in bucket.objects(""))


def xorb_of(data: bytes) -> bytes:
    """Pack weights as a Xet client does: each chunk has its bytes grouped, and is then compressed."""
    grouped = np.frombuffer(data, np.uint8).reshape(-1, CHUNK // 4, 4).transpose(0, 2, 1)
    packed = (lz4.frame.compress(chunk.tobytes()) for chunk in grouped)
    return b"".join(struct.pack("<II", len(chunk) << 8, CHUNK << 8 | 2) + chunk for chunk in packed)


def run(bucket: Bucket, folder: Path, count: int) -> None:
    piece = np.random.default_rng(0).standard_normal(PIECE // 4, np.float32).tobytes()
    parts, session, xorb = BucketParts(bucket), Session("xet"), xorb_of(piece)
    stored = bucket.write("file", [piece] * count)
    for number in range(count):
        parts.put(session.name, str(number), [xorb])
        parts.write_part("parts", number + 1, number * PIECE, [piece])
    segments = [Segment(str(number), PIECE, 0, PIECE // CHUNK) for number in range(count)]
    file = SourceFile.at(stored, "file")

    def tensors(size: int) -> list[LazyTensor]:
        extents = (Extent(file, offset, size, "") for offset in range(0, file.size, size))
        return [LazyTensor.stored((size // 4096, 1024), FLOAT32, extent) for extent in extents]

    def converted(these: Iterable[LazyTensor]) -> Iterable[object]:
        return read_content([tensor.node for tensor in these], folder)

    def exported() -> Iterator[bytes]:
        with file.open() as stream:
            yield from iter(partial(stream.read, MIB // 2), b"")

    def joined_parts() -> Iterator[object]:
        with parts.finish("parts", folder) as blob:
            yield blob

    def rate(read: Callable[[], Iterable[object]]) -> float:
        started = time.perf_counter()
        for _ in read():
            pass
        return file.size / 1e6 / (time.perf_counter() - started)

    def show(label: str, speed: float, **baselines: float) -> None:
        shares = "".join(f"{speed / other:>7.2f} of a plain {name}" for name, other in baselines.items())
        print(f"{label:<38}{speed:>6.0f} MB/s{shares}")

    streamed, stage = partial(stored.stream, 0, stored.size), partial(BucketBlobs(bucket).stage, folder)
    reads: dict[str, Callable[[], Iterable[object]]] = {
        "Reading and unpacking a Xet upload": lambda: session.read(parts, segments),
        "Converting tensors of 16 MiB": lambda: converted(tensors(16 * MIB)),
        "Converting tensors of 64 KiB": lambda: converted(tensors(CHUNK)),
        "Casting tensors of 16 MiB": lambda: converted(each.cast(BFLOAT16) for each in tensors(16 * MIB)),
        "Comparing tensors of 16 MiB": lambda: (strip for each in tensors(16 * MIB) for strip in read_strips(each)),
        "Exporting, as a Hub client reads": exported,
    }
    read = max(rate(streamed) for _ in range(2))  # The first also opens the connections.
    show("A plain read (target 0.5 of it)", read)
    for label, path in reads.items():
        show(label, rate(path), read=read)
    # A join must also write what it reads.
    show("A plain copy, hashed", copy := rate(lambda: [stage(streamed())]), read=read)
    show("Joining a Xet upload", rate(lambda: [stage(session.read(parts, segments))]), read=read, copy=copy)
    show("Joining the parts of a push", rate(joined_parts), read=read, copy=copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--milliseconds", type=float, default=20, help="of latency for each request")
    arguments = parser.parse_args()
    print(describe_machine())
    with scratch() as folder, delayed_bucket(arguments.milliseconds / 1000) as bucket:
        run(bucket, folder, max(arguments.megabytes * MIB // PIECE, 1))


if __name__ == "__main__":
    main()
