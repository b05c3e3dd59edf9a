"""What both ends of a connection to a worker agree on. It loads no torch."""

import grpc

HEARTBEAT_SECONDS = 0.5
SECRET_HEADER = "baton-secret"

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # Otherwise a new worker inherits the reconnection back-off of a dead one at its address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)


def credentials(secret: str) -> tuple[tuple[str, str]]:
    """The metadata that every call to a worker needs."""
    return ((SECRET_HEADER, secret),)


def group_id(worker: str, group: int) -> str:
    return f"{worker}.{group}" if group else worker


def worker_of(group_id: str) -> str:
    return group_id.partition(".")[0]
