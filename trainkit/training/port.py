"""Keeps strangers away from a worker's port, where TensorFlow runs any graph that it is sent.

TensorFlow listens on every interface, and has no setting for that. But its socket is among our
descriptors, and Linux lets a process give its own sockets a filter on the sender's address.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import sys
import time
from collections.abc import Iterable, Iterator

from trainkit.console import note
from trainkit.errors import UserError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

# Classic BPF, from linux/filter.h.
_SO_ATTACH_FILTER, _IP_HEADER = 26, -0x100000
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP, _IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x05, 0x15, 0x06
_ADMIT, _DROP = (_RETURN, 0, 0, -1), (_RETURN, 0, 0, 0)
_SOURCE_OFFSET = {4: 12, 6: 8}


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def bypass_proxy(hosts: Iterable[str]) -> None:
    """gRPC would send even the traffic between workers through https_proxy."""
    listed = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    names = [*filter(None, listed.split(",")), *hosts, "localhost"]
    os.environ["no_grpc_proxy"] = ",".join(dict.fromkeys(names))  # noqa: SIM112


def addresses_of(hosts: Iterable[str], patience: float) -> set[Address]:
    """A scheduler may publish a worker's name only once that worker has started."""
    found, deadline = set[Address](), time.monotonic() + patience
    for host in hosts:
        for attempt in range(sys.maxsize):
            try:
                found |= {_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
                break
            except (socket.gaierror, UnicodeError) as error:
                if time.monotonic() > deadline:
                    raise UserError(f"TF_CONFIG names {host}, which has no address.") from error
                if not attempt:
                    note(f"Waiting for {host}, from TF_CONFIG, to get an address.")
                time.sleep(1)
    if any(address.is_loopback and address.version == 4 for address in found):
        found.add(ipaddress.IPv4Address("127.0.0.1"))  # Linux calls all of 127.x.x.x from here.
    return found


def _address(text: str | int) -> Address:
    address = ipaddress.ip_address(str(text).partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _program(members: set[Address]) -> bytes:
    """A dual-stack socket gets both kinds of packet, so the version chooses a list of addresses."""
    lists: dict[int, list[tuple[int, int, int, int]]] = {4: [], 6: []}
    for member in members:
        words = struct.unpack(f"!{len(member.packed) // 4}I", member.packed)
        for index, word in enumerate(words):
            offset = _IP_HEADER + _SOURCE_OFFSET[member.version] + 4 * index
            to_next_member = 2 * (len(words) - index) - 1
            lists[member.version] += [
                (_LOAD_WORD, 0, 0, offset),
                (_IF_EQUAL, 0, to_next_member, word),
            ]
        lists[member.version].append(_ADMIT)
    version = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4), (_IF_EQUAL, 1, 0, 4)]
    program = [*version, (_JUMP, 0, 0, len(lists[4]) + 1), *lists[4], _DROP, *lists[6], _DROP]
    return b"".join(struct.pack("HBBI", *codes, value % 2**32) for *codes, value in program)


def _sockets_on(port: int, *, listening: bool) -> Iterator[socket.socket]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            copy = socket.socket(fileno=os.dup(descriptor))
        except OSError:  # It has been closed meanwhile.
            continue
        with copy:
            if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.getsockname()[1] == port:
                accepts = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if copy.type == socket.SOCK_STREAM and bool(accepts) == listening:
                    yield copy


def admit_only(members: set[Address], port: int) -> None:
    """Filters the port, and drops strangers who came before that. Raises OSError if it cannot."""
    if sys.platform != "linux":
        raise OSError("only Linux has such filters")
    program = _program(members)
    code, is_filtered = ctypes.create_string_buffer(program), False
    for listener in _sockets_on(port, listening=True):
        description = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, description)
        is_filtered, deadline = True, time.monotonic() + 10
        while _waiting_to_be_accepted(listener):  # Until then they are not among our descriptors.
            if time.monotonic() > deadline:
                raise OSError("connections from before the filter are still waiting")
            time.sleep(0.01)
    if not is_filtered:
        raise OSError("its socket was not found")
    time.sleep(0.05)  # For a connection that is being handed over just now.
    for connection in _sockets_on(port, listening=False):
        with contextlib.suppress(OSError):  # It has hung up by itself.
            if _address(connection.getpeername()[0]) not in members:
                connection.shutdown(socket.SHUT_RDWR)


def _waiting_to_be_accepted(listener: socket.socket) -> int:
    """For a listening socket, Linux reports this in tcp_info's tcpi_unacked."""
    info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 28)
    return int(struct.unpack_from("I", info, 24)[0])
