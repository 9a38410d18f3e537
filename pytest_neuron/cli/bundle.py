"""`pytest-neuron bundle`: writes one archive for a bug report, and sends it nowhere."""

from __future__ import annotations

import argparse
import io
import os
import tarfile
import tempfile
import time
from pathlib import Path

from pytest_neuron.cli.outcome import WELL, Outcome
from pytest_neuron.core import evidence_files
from pytest_neuron.errors import InputError
from pytest_neuron.gate.bundle.case import read_case
from pytest_neuron.gate.bundle.contents import INFODUMP, Contents
from pytest_neuron.gate.bundle.draft import write_draft
from pytest_neuron.util.files import aligned
from pytest_neuron.util.ranges import count

_FOLDER = "neuron-bundle"
_DRAFT = "issue.md"
# What to say when no launch had a file of this name.
_WHY_NONE = {
    INFODUMP: "no log has one; the runtime prints it on an error, or at NEURON_RT_LOG_LEVEL=INFO",
    evidence_files.NEURON_LS: "the run saved none",
}


def bundle(arguments: argparse.Namespace) -> Outcome:
    """Packs a draft of a bug report, with the evidence that its run kept."""
    output: Path = arguments.output
    if not output.name.endswith((".tar.gz", ".tgz")):
        raise InputError(f"the bundle's name must end in .tar.gz, and {output} does not")
    case = read_case(arguments.source)
    contents = Contents()
    for test in dict.fromkeys(finding.test for finding in case.findings):
        for run in case.runs:
            for used in run.used_by(test):
                contents.add_launch(run, used)
    for run in case.runs:
        contents.add_packages(run.side, run.report)
    files = contents.masked_files()
    draft = contents.redact(write_draft(case, contents, files))
    files = {_DRAFT: draft.encode(errors="replace"), **files}
    _write_archive(output, files)

    kinds = set(map(os.path.basename, files))
    left_out = [contents.redact(text) for text in contents.left_out]
    left_out += [f"{name}: {why}" for name, why in _WHY_NONE.items() if name not in kinds]
    sizes = {name: len(data) for name, data in files.items()}
    data = {"bundle": str(output), "files": sizes, "left_out": left_out}
    return Outcome(WELL, _describe(output, sizes, left_out), data)


def _write_archive(output: Path, files: dict[str, bytes]) -> None:
    """Writes all or nothing, for its owner alone, and names no user in it."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".bundle-") as folder:
            draft = Path(folder, output.name)
            draft.touch(mode=0o600)
            with tarfile.open(draft, "w:gz", compresslevel=6) as archive:
                for name, data in files.items():
                    entry = tarfile.TarInfo(f"{_FOLDER}/{name}")
                    entry.size = len(data)
                    entry.mtime = int(time.time())
                    archive.addfile(entry, io.BytesIO(data))
            draft.replace(output)
    except OSError as error:
        raise InputError(f"can't write {output}: {error.strerror}") from None


def _describe(output: Path, sizes: dict[str, int], left_out: list[str]) -> str:
    lines = [f"wrote {output} ({_size(output.stat().st_size)}), with {count(len(sizes), 'file')}:"]
    lines += aligned([(f"{_size(size):>10}", name) for name, size in sizes.items()])
    if left_out:
        lines += ["", "Left out:", *(f"  {text}" for text in left_out)]
    lines += ["", f"Nothing was sent. Read it before you share it, and begin with {_DRAFT}."]
    lines.append("- Known secrets are masked. Logs and scripts show your prompts and paths.")
    if any(evidence_files.is_graph(os.path.basename(name)) for name in sizes):
        lines.append("- Weights are left out, but the graphs show the model's structure.")
    return "\n".join(lines)


def _size(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    if size < 1 << 20:
        return f"{size / 1024:.1f} kB"
    return f"{size / (1 << 20):.1f} MB"
