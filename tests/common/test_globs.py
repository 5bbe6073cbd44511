"""Patterns match what Python's own globs match, while the mount is sound."""

import glob
import itertools
import os

import pytest

from hsdump.common.globs import matching, matching_in

FILES = "a.json", ".a.json", "a/b.json", "a/.b/a.json", "a/b/a.json", "b/[a].json", "b/a"
PARTS = "*", "**", ".*", "a", "[ab]", "?.json", "*.json", "[[]a].json", "..", "link"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    root = tmp_path / "x" / "y" / "tree"
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "link").symlink_to("a")
    (root / "b" / "broken.json").symlink_to("gone")
    monkeypatch.chdir(root)
    return root


def files_of(paths):
    return {path for path in paths if path and not os.path.isdir(path)}


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_every_pattern_finds_the_files_of_the_standard_glob(tree, depth, is_absolute):
    num_found = 0
    for parts in itertools.product(PARTS, repeat=depth):
        pattern = os.path.join(tree if is_absolute else "", *parts)
        found = files_of(matching(pattern))
        # After a file, Python lets `**` match nothing and yields a path that does not exist.
        assert found == files_of(filter(os.path.lexists, glob.glob(pattern, recursive=True))), parts
        num_found += len(found)
    assert num_found > 3


def test_a_closing_slash_matches_only_folders(tree):
    assert list(matching("*/")) == ["a/", "b/", "link/"]


def test_a_folders_own_matches_include_hidden_files(tree):
    assert matching_in(tree, "*.json") == [tree / ".a.json", tree / "a.json"]
    assert matching_in(tree / "gone", "*") == matching_in(tree / "a.json", "*") == []
