"""A bisect's folder, and the results in it from which an interrupted one goes on."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pytest_neuron.bisection.search import Verdict
from pytest_neuron.bisection.symptoms import Symptom
from pytest_neuron.errors import InputError
from pytest_neuron.util.files import write_atomically
from pytest_neuron.util.locking import locked

_FILE = "bisect.json"
_TRIALS = "trials"


@dataclass
class Ends:
    """What the good image and the bad one were seen to do."""

    # The tests to run. With none, it is the whole suite.
    tests: list[str]
    sought: list[Symptom]
    # Every finding of the bad image, also those that did not show again, each with its text.
    findings: list[tuple[Symptom, str]]
    # The name of the trial's folder that has the good image's report on those tests.
    baseline: str


@dataclass
class Progress:
    """All that a bisect has learnt."""

    # A digest of the command, since its arguments may hold a secret.
    command: str
    # The id of each image that was run, by its name.
    images: dict[str, str] = field(default_factory=dict)
    ends: Ends | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    runs: int = 0
    is_finished: bool = False


class Journal:
    """The folder that `--out` names."""

    def __init__(self, folder: Path, command: str) -> None:
        self._file = folder / _FILE
        self.trials = folder / _TRIALS
        self.progress = Progress(command)

    def resume(self, id_of: Callable[[str], str | None]) -> str | None:
        """Takes up an unfinished bisect, or starts afresh. Says which, if there was one."""
        earlier = None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            earlier = msgspec.json.decode(self._file.read_bytes(), type=Progress)
        note = None
        if earlier and earlier.ends and not earlier.is_finished:
            obstacle = self._why_not(earlier, earlier.ends, id_of)
            if obstacle is None:
                self.progress = earlier
                return f"resuming the bisect in {self._file.parent}"
            note = f"starting afresh, because {obstacle}"
        self.save()
        if self.trials.exists():
            shutil.rmtree(self.trials)
        return note

    def _why_not(
        self, earlier: Progress, ends: Ends, id_of: Callable[[str], str | None]
    ) -> str | None:
        if earlier.command != self.progress.command:
            return "the command or its settings have changed"
        if not (self.trials / ends.baseline).is_dir():
            return "its reports are gone"
        for name, image_id in earlier.images.items():
            if id_of(name) != image_id:
                return f"{name} is no longer known to be the image that was tried"
        return None

    def new_trial(self) -> Path:
        self.trials.mkdir(exist_ok=True)
        taken = [int(one.name) for one in self.trials.iterdir() if one.name.isdecimal()]
        folder = self.trials / f"{max(taken, default=0) + 1:02}"
        folder.mkdir()
        return folder

    def save(self) -> None:
        write_atomically(self._file, msgspec.json.encode(self.progress).decode())


@contextlib.contextmanager
def open_journal(folder: Path, command: str) -> Iterator[Journal]:
    """Holds the folder, which must be new, empty or an earlier bisect's."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, timeout=0))
        except TimeoutError:
            raise InputError(f"another bisect is using {folder}; give --out another") from None
        except OSError as error:
            raise InputError(
                f"--out needs a folder; can't make {folder}: {error.strerror}"
            ) from None
        if any(folder.iterdir()) and not (folder / _FILE).exists():
            raise InputError(f"{folder} has other files in it; give --out a new folder")
        yield Journal(folder, command)
