"""installed but unused, over pytest with xdist"""

import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.tools import inherited_environment, scratch


def installed(folder, *packages):
    """A real install, since pytest reads the list of each plugin's files at every start."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", *packages], check=True, capture_output=True)
    return [folder / "bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def run(folder, command):
    env = inherited_environment() | {"PYTHONHASHSEED": "0"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True)


def seconds(folder, pytest):
    began = time.perf_counter()
    run(folder, pytest)
    return time.perf_counter() - began


def instructions(folder, pytest):
    counter = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]
    counted = re.search(r"I\s+refs:\s+([\d,]+)", run(folder, counter + pytest).stderr)
    return int(counted[1].replace(",", ""))


def compare(folder, ours, plain, tests, pairs):
    (folder / "test_it.py").write_text("".join(f"def test_{n}(): pass\n" for n in range(tests)))
    for pytest in (ours, plain):
        run(folder, pytest)  # to compile everything
    ratios = [seconds(folder, ours) / seconds(folder, plain) for _ in range(pairs)]
    line = f"  {tests} tests: {statistics.median(ratios):.3f} in time (median of {pairs} pairs)"
    if tests == 1 and shutil.which("valgrind"):
        bare = instructions(folder, plain)
        line += f", {instructions(folder, ours) / bare:.3f} in instructions"
        line += f", or {instructions(folder, [*ours, '-p', 'no:neuron']) / bare:.3f} if not loaded"
    print(line, flush=True)


def main(options):
    with scratch() as environments:
        ours = installed(environments / "ours", Path(__file__).parents[1])
        plain = installed(environments / "plain", "pytest", "pytest-xdist")
        for tests, pairs in ((1, 100), (10_000, 9)):
            with scratch() as folder:
                compare(folder, ours, plain, tests, pairs)
