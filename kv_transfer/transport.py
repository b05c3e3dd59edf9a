"""Which way a read came. NIXL doesn't say what UCX chose, so ask the kernel what TCP carried."""

import contextlib
import os
import socket
import stat
import struct

LEAST_BYTES = 32 * 2**10
"""A smaller read can't be told from the control messages beside it."""
_BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's struct tcp_info.


def tcp_bytes_received() -> int:
    """Over all of this process's open sockets. 0 where the kernel doesn't count."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, struct.error):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as each:
                    info = each.getsockopt(
                        socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size
                    )
                total += _BYTES_RECEIVED.unpack(info)[0]
    return total


def name_transport(tcp_bytes_before: int, moved_bytes: int, same_host: bool) -> str:
    after = tcp_bytes_received()
    if after == 0 or after < tcp_bytes_before:  # Nothing is counted, or a socket has closed.
        return ""
    if after - tcp_bytes_before >= 0.9 * moved_bytes:
        return "tcp"
    return "local" if same_host else "rdma"
