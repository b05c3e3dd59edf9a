"""How workers on one machine lend each other the cores that they aren't using.

While it has steps to run, a worker holds a lock on as many bytes of the temporary folder as it has
threads of its own. The kernel drops the locks of a worker that dies, and no file is left behind.
A prefill worker's bytes are in the upper half, so that a decode worker can tell when prompts wait.
"""

import contextlib
import fcntl
import os
import secrets
import struct
import tempfile

_LOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid.
_END = 2**62
_HALF = _END // 2


class Cores:
    def __init__(self, own: int, total: int | None) -> None:
        """`total` is for all the workers. With None, this one neither lends nor borrows."""
        self.most = max(own, total or 0)
        self._own = own
        self._start = 1 + secrets.randbelow(_HALF - own - 1)
        self._held: int | None = None
        self._folder: int | None = None
        if self.most > own:
            with contextlib.suppress(OSError):  # Where locks don't work, each keeps to its own.
                folder = os.open(tempfile.gettempdir(), os.O_RDONLY)
                _request(folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 1, 1)
                self._folder = folder

    def set_busy(self, busy: bool, prefill: bool = False) -> None:
        start = self._start + _HALF * prefill if busy else None
        if self._folder is None or start == self._held:
            return
        if self._held is not None:
            _request(self._folder, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self._held, self._own)
        if start is not None:
            _request(self._folder, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, start, self._own)
        self._held = start

    def prompts_wait(self) -> bool:
        """Whether a prefill worker on this machine would use the cores that this one left idle."""
        return self._folder is not None and _locked(self._folder, _HALF, _END) > 0

    def allowed(self) -> int:
        """This worker's part of the cores, if the busy workers divide them all."""
        if self._folder is None:
            return self._own
        others = _locked(self._folder, 1, _END)
        return max(self._own, self.most * self._own // (self._own + others))

    def close(self) -> None:
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None


def _request(folder: int, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
    lock = _LOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return _LOCK.unpack(fcntl.fcntl(folder, command, lock))


def _locked(folder: int, start: int, end: int) -> int:
    """How many of these bytes others hold. The kernel names one lock at a time."""
    if start >= end:
        return 0
    lock = _request(folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, end - start)
    kind, _, first, length, _ = lock
    if kind == fcntl.F_UNLCK:
        return 0
    stop = first + length if length else end
    return stop - first + _locked(folder, start, first) + _locked(folder, stop, end)
