"""What weeks do to a folder: files are deleted, cut, swapped and added."""

import shutil

FOREIGN = b'{"id": "mine", "note": "no hsdump wrote this line: %d"}\n'


def files_in(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def contents(root):
    return {path: path.read_bytes() for path in files_in(root)}


class Spoiler:
    """`other` is a folder of the same kind from another job. `names` are where files may appear."""

    def __init__(self, rng, root, other, names):
        self.rng, self.root, self.other, self.names = rng, root, other, sorted(names)
        self.done = []  # for the message of a failed test
        self._foreign = set()

    def spoil(self):
        """Return the bytes of the files that came from elsewhere."""
        steps = self.delete, self.cut, self.swap, self.add_text, self.add_other
        for step in self.rng.choices(steps, k=self.rng.choice((1, 1, 2, 3))):
            if len(files_in(self.root)) > 1:
                self.done.append((step.__name__, step()))
        return self._foreign & set(contents(self.root).values())

    def delete(self):
        path = self.rng.choice(sorted(self.root.rglob("*")))
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return path

    def cut(self):
        data = (path := self.rng.choice(files_in(self.root))).read_bytes()
        size = self.rng.choice((0, max(len(data) - 1, 0), self.rng.randint(0, len(data))))
        path.write_bytes(data[:size])
        return path, size

    def swap(self):
        first = self.rng.choice(files_in(self.root))
        others = [path for path in files_in(self.root) if path != first]
        second = self.rng.choice([p for p in others if p.suffix == first.suffix] or others)
        data = first.read_bytes()
        first.write_bytes(second.read_bytes())
        second.write_bytes(data)
        return first, second

    def add_text(self):
        data = FOREIGN % self.rng.getrandbits(32)
        self._foreign.add(data)
        return self._put(self.root / self.rng.choice(self.names), data)

    def add_other(self):
        source = self.rng.choice(files_in(self.other))
        if source.suffix in (".safetensors", ".pt", ".ckpt"):
            self._foreign.add(source.read_bytes())
        return self._put(self.root / source.relative_to(self.other), source.read_bytes())

    def _put(self, path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path
