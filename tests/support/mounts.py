"""A mount that misbehaves on cue, in this process. netfs.py has a real one."""

import contextlib
import errno
import io
import itertools
import os
import sys
from pathlib import Path

import pytest

from hsdump.common import outages

PASSING = errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EMFILE
LOOKUPS = "stat", "lstat", "open", "listdir", "scandir"
_CALLS = *LOOKUPS, "mkdir", "link", "rename", "replace", "unlink"


@contextlib.contextmanager
def intercepting(root, before):
    """Call `before(name, path)` ahead of each file-system call under `root`. It may raise."""

    real_open = io.open  # which pathlib calls

    def wrap(name, real):
        def call(path=".", *args, **kwargs):
            if not isinstance(path, int) and os.fsdecode(path).startswith(str(root)):
                creates = real is real_open and args[:1] == ("ab",)
                before("create" if creates else name, Path(os.fsdecode(path)))
            return real(path, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in _CALLS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        patch.setattr(io, "open", wrap("open", real_open))
        patch.setattr(outages, "FIRST_PAUSE", 0.001)
        patch.setattr(outages, "LONGEST_PAUSE", 0.001)
        yield


def failure(code, path):
    return OSError(code, os.strerror(code), str(path))


@contextlib.contextmanager
def failing_once_everywhere(root, depth=3):
    """Fail the first call from each place in hsdump, told by `depth` frames. Yield those places."""
    places, codes = set(), itertools.cycle(PASSING)

    def before(name, path):
        frame, frames = sys._getframe(), []
        while frame and len(frames) < depth:
            module = frame.f_globals.get("__name__", "")
            if module.startswith("hsdump.") and module != outages.__name__:
                frames.append((module, frame.f_lineno))
            frame = frame.f_back
        if frames and (name, *frames) not in places:
            places.add((name, *frames))
            raise failure(next(codes), path)

    with intercepting(root, before):
        yield places


@contextlib.contextmanager
def cached_as_absent(root):
    """As on a node that looked for each file just before it came: a listing alone shows it."""
    hidden = set(root.rglob("*"))

    def before(name, path):
        if name == "create" and path in hidden:
            raise failure(errno.EEXIST, path)
        if name in LOOKUPS and hidden.intersection([path, *path.parents]):
            raise failure(errno.ENOENT, path)
        if name in ("listdir", "scandir"):
            hidden.difference_update([each for each in hidden if each.parent == path])

    with intercepting(root, before):
        yield hidden


@contextlib.contextmanager
def recording(root):
    calls = []
    with intercepting(root, lambda *call: calls.append(call)):
        yield calls
