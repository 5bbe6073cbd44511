import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "chaos.py"


@pytest.mark.slow
def test_sixteen_kills_cost_no_conversation_and_no_committed_file(tmp_path):
    command = [sys.executable, SCRIPT, "--kills", "16", "--work-dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(done.stdout)
    assert set(results) == {"shards", "modelopt"}
    for result in results.values():
        assert result["kills"] == 8 and result["kills_while_writing"] > 0
        assert result["dumped_before_the_last_run"] > 0
        assert result["lost"] == result["duplicated"] == result["wrong"] == 0
        assert result["rewritten"] == result["redone"] == result["temporary_files_left"] == 0
