"""The files in Ray's temporary folder without which no process can start on this node."""

import contextlib
import fcntl
import os

from ray._private.worker import global_worker


def keep_from_cleaners(folder: os.PathLike[str] | None = None) -> None:
    """Until this process ends. By default, the folder of Ray's session on this node.

    systemd-tmpfiles skips a locked folder, and all that is in it.
    """
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        descriptor = os.open(folder or global_worker.node.get_session_dir_path(), os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def file_loss() -> str | None:
    """A warning, if one of them is gone."""
    node = global_worker.node
    token = os.environ.get("RAY_AUTH_TOKEN_PATH")
    for file in (node.raylet_socket_name, node.plasma_store_socket_name, token):
        if file and not os.path.exists(file):
            return (
                f"{file} was deleted, so no worker can start on {node.node_ip_address}. "
                "Start the service again, or on a cluster, that node's Ray."
            )
    return None
