"""Loaded into a benchmark's server: while the file $SLOW_DISK exists, writes go at its rate."""

import os
import threading
import time

_pwrite, _one_at_a_time = os.pwrite, threading.Lock()


def _slow_pwrite(descriptor, data, offset):
    try:
        with open(os.environ["SLOW_DISK"]) as file:
            bytes_per_second = float(file.read())
    except (OSError, ValueError):
        return _pwrite(descriptor, data, offset)
    with _one_at_a_time:
        time.sleep(len(data) / bytes_per_second)
    return _pwrite(descriptor, data, offset)


os.pwrite = _slow_pwrite
