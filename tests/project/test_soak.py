import subprocess
import sys

import pytest
from support.images import CHECKOUT


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--no-docker", "", "--no-docker --gpus --leases=12 --kills=2"])
def test_a_short_soak_loses_nothing(request, flags):
    if "--no-docker" not in flags:
        request.getfixturevalue("images")
    command = [sys.executable, "-m", "benchmarks.soak", "--leases=30", "--kills=5"]
    done = subprocess.run(command + flags.split(), cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 overlaps, 0 other failed starts, 0 orphans, 0 lost cores" in done.stdout
