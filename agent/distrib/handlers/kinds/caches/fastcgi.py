"""One FastCGI request without a body."""

import socket
import struct
from collections.abc import Mapping
from typing import NamedTuple

# The version, type, request, length and padding.
_RECORD = struct.Struct(">BBHHBx")
_BEGIN, _END, _PARAMS, _STDIN, _STDOUT, _STDERR = 1, 3, 4, 5, 6, 7
_AS_RESPONDER = struct.pack(">H6x", 1)
_LONG = 0x8000_0000
_KEPT_BYTES = 64 * 1024

#: A socket's path, or a host and a port.
Address = str | tuple[str, int]


class Response(NamedTuple):
    stdout: bytes
    stderr: bytes


def request(address: Address, params: Mapping[str, bytes], timeout: float) -> Response:
    pairs = b"".join(
        struct.pack(">II", _LONG | len(name), _LONG | len(value)) + name.encode() + value
        for name, value in params.items()
    )
    records = (_BEGIN, _AS_RESPONDER), (_PARAMS, pairs), (_PARAMS, b""), (_STDIN, b"")
    sent = b"".join(_RECORD.pack(1, kind, 1, len(data), 0) + data for kind, data in records)
    streams = {_STDOUT: b"", _STDERR: b""}
    with _connect(address, timeout) as server, server.makefile("rb") as answer:
        server.sendall(sent)
        while len(head := answer.read(_RECORD.size)) == _RECORD.size:
            version, kind, _, length, padding = _RECORD.unpack(head)
            if version != 1:
                raise ConnectionError("it does not speak FastCGI")
            data = answer.read(length + padding)[:length]
            if kind == _END:
                return Response(streams[_STDOUT], streams[_STDERR])
            streams[kind] = (streams.get(kind, b"") + data)[-_KEPT_BYTES:]
    raise ConnectionError("it closed the connection without an answer")


def _connect(address: Address, timeout: float) -> socket.socket:
    if not isinstance(address, str):
        return socket.create_connection(address, timeout)
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(timeout)
        server.connect(address)
        return server.dup()
