"""A bisect's folder, and the results in it from which an interrupted one goes on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pytest_neuron.bisection.search import Verdict
from pytest_neuron.bisection.symptoms import Symptom
from pytest_neuron.errors import InputError
from pytest_neuron.util.files import write_atomically
from pytest_neuron.util.locking import locked

# One for each command, by its digest, since its arguments may hold a secret.
_FILE = "bisect-{}.json"
_DIGITS = 16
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

    # The id of each image that was run, by its name.
    images: dict[str, str] = field(default_factory=dict)
    ends: Ends | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    runs: int = 0
    is_finished: bool = False


class Journal:
    """The folder that `--out` names. Nothing in it is removed, since trials take hours."""

    def __init__(self, folder: Path, digest: str) -> None:
        self._file = folder / _FILE.format(digest[:_DIGITS])
        self.trials = folder / _TRIALS
        self.progress = Progress()

    def resume(self, id_of: Callable[[str], str | None]) -> str | None:
        """Takes up this command's unfinished bisect, or starts afresh. Says which, if in doubt."""
        earlier = _unfinished(self._file)
        note = None
        if earlier:
            obstacle = self._why_not(earlier, id_of)
            if obstacle is None:
                self.progress = earlier
                return f"resuming the bisect in {self._file.parent}"
            note = f"starting afresh, because {obstacle}"
        elif any(map(_unfinished, _journals_in(self._file.parent))):
            note = "starting afresh; the unfinished bisect here had other arguments or settings"
        self.save()
        return note

    def _why_not(self, earlier: Progress, id_of: Callable[[str], str | None]) -> str | None:
        assert earlier.ends
        if not (self.trials / earlier.ends.baseline).is_dir():
            return "its reports are gone"
        for name, image_id in earlier.images.items():
            # A cluster has ids of another kind. Where the engine can't say, the next trial does.
            if image_id.startswith("sha256:") and id_of(name) not in (None, image_id):
                return f"{name} is no longer the image that was tried"
        return None

    def new_trial(self) -> Path:
        self.trials.mkdir(exist_ok=True)
        taken = [int(one.name) for one in self.trials.iterdir() if one.name.isdecimal()]
        folder = self.trials / f"{max(taken, default=0) + 1:02}"
        folder.mkdir()
        return folder

    def save(self) -> None:
        write_atomically(self._file, msgspec.json.encode(self.progress).decode())


def _journals_in(folder: Path) -> list[Path]:
    return list(folder.glob(_FILE.format("[0-9a-f]" * _DIGITS)))


def _unfinished(file: Path) -> Progress | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        progress = msgspec.json.decode(file.read_bytes(), type=Progress)
        if progress.ends and not progress.is_finished:
            return progress
    return None


@contextlib.contextmanager
def open_journal(folder: Path, digest: str) -> Iterator[Journal]:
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
        if any(folder.iterdir()) and not _journals_in(folder):
            raise InputError(f"{folder} has other files in it; give --out a new folder")
        yield Journal(folder, digest)
