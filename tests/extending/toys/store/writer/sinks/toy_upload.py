"""A toy sink for folders named *.bucket: it gathers a file in memory and uploads it whole."""

from hsdump.common.commit import commit_bytes
from hsdump.store.writer.sinks.base import PendingFile, Sink


class ToyUpload(Sink):
    name = "upload"

    @classmethod
    def takes(cls, root):
        return root.suffix == ".bucket"

    def create(self, name, size):
        return _Upload(self.root, name, bytearray(size))


class _Upload(PendingFile):
    def __init__(self, root, name, data):
        self.root, self.name, self.data = root, name, data

    def write(self, offset, rows):
        self.data[offset : offset + rows.size] = rows.tobytes()

    def commit(self, rest):
        for offset, data in rest:
            self.data[offset : offset + len(data)] = data
        commit_bytes(self.root, self.root / self.name, self.data)
        with self.root.with_suffix(".uploads").open("a") as log:
            print(self.name, file=log)

    def discard(self):
        self.data = None
