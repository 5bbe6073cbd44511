"""A codec, a format and a sink are each one new file, with no other change to the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hsdump
from support.data import random_tokens, token_rows, write_jsonl
from support.models import tiny_model

USE_THEM = """if True:
    import json, sys
    from pathlib import Path

    import hsdump, torch
    from hsdump.cli.main import main

    def run(root, *flags):
        line = ["run", "--model", sys.argv[1], "--input-file", "rows.jsonl", "--output-dir", root]
        assert main([*line, "--engine", "transformers", "--shard-size", "60KB", *flags]) == 0
        return Path(root)

    assert Path(hsdump.__file__).parent == Path("hsdump").absolute()
    plain = run("plain", "--dtype", "fp32")
    roots = [run("one.bucket", "--format", "toy", "--dtype", "toy8")]
    roots += [run("two.bucket", "--dtype", "toy8"), run("three", "--format", "toy")]
    assert main(["export", "one.bucket", "--format", "modelopt", "--output-dir", "four"]) == 0
    for root in [*roots, Path("four")]:
        for item, wanted in zip(hsdump.open(root), hsdump.open(plain), strict=True):
            for key in ("conversation_id", "source"):
                assert item.pop(key) == wanted.pop(key)
            torch.testing.assert_close(item, wanted, check_dtype=False, rtol=0.01, atol=0.05)
        assert main(["verify", str(root), "--reference"]) == 0
        assert main(["info", str(root)]) == 0

    for root, pattern in (roots[0], "*.toy"), (roots[1], "*.safetensors"):
        files = sorted(root.rglob(pattern))
        uploaded = sorted(root / name for name in root.with_suffix(".uploads").read_text().split())
        assert len(files) > 1 and files == uploaded
        data = bytearray(files[0].read_bytes())
        data[4096] ^= 1
        files[0].write_bytes(data)
        assert "fails the checksum" in hsdump.verify(root, repair=True).faults[0]
    run("one.bucket", "--format", "toy", "--dtype", "toy8")
    assert hsdump.verify("one.bucket").ok and not Path("three.uploads").exists()
    main(["run", "--help"])
"""


@pytest.mark.slow
def test_a_toy_codec_format_and_sink_dump_read_and_verify(tmp_path):
    package = shutil.copytree(Path(hsdump.__file__).parent, tmp_path / "hsdump")
    toys = Path(__file__).with_name("toys")
    added = [path.relative_to(toys) for path in toys.rglob("*.py")]
    assert len(added) == 3 and not any((package / name).exists() for name in added)
    for name in added:
        shutil.copy(toys / name, package / name)
    write_jsonl(tmp_path / "rows.jsonl", token_rows(6, prefix=random_tokens(20)))
    done = subprocess.run(
        [sys.executable, "-c", USE_THEM, tiny_model()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "|int4|toy8" in done.stdout and "|speculators|toy" in done.stdout
