"""Words the pytest command that repeats a run, or one of its tests."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping

import pytest

from pytest_neuron.util.redaction import Redactor, redact

# They would spread one test over workers, or overwrite what the run wrote.
_DROPPED_WITH_A_VALUE = re.compile(
    r"--neuron-(report|log-dir|gate|only|image)|--(junit-?xml|basetemp)"
    r"|-n|--(numprocesses|maxprocesses|dist|tx)"
)
_DROPPED = re.compile(r"--neuron-(require|keep|update-references)|-n\w+|-d|--")
# Under --dist=loadgroup, some releases of xdist add this to an id.
_GROUP = re.compile(r"@[^]:/]*$")


class RepeatCommands:
    """Commands for the folder in which pytest was started. They hold no secret."""

    def __init__(self, config: pytest.Config, swaps: Mapping[str, str]) -> None:
        """`swaps` are the settings of --neuron-image that count."""
        words = [os.fspath(word) for word in config.invocation_params.args]
        self._flags = Redactor()
        self._flags.add_flags(words)
        self._paths = [path for path in config.getoption("file_or_dir") if path in words]
        self._options = self._quoted(_kept(_without(words, self._paths)))
        self._root = config.rootpath
        self._here = config.invocation_params.dir
        self._has_groups = config.getoption("dist", None) == "loadgroup"
        self._swaps = swaps

    def of_the_run(self) -> str:
        return self._command(self._paths, self._swaps)

    def of_test(self, nodeid: str, images: Collection[str | None], names: Collection[str]) -> str:
        """`images` are those that the test ran, if it came so far, and `names` its swaps."""
        if self._has_groups:
            nodeid = _GROUP.sub("", nodeid)
        if redact(nodeid) != nodeid:
            nodeid = nodeid.partition("[")[0]
        file, colons, name = nodeid.partition("::")
        path = os.path.relpath(os.path.join(self._root, file), self._here)
        if path.startswith(("-", "@")):
            path = f"./{path}"
        swaps = {name: image for name, image in self._swaps.items() if image in images}
        # A gate gives one image under several names, and a name that goes unused fails the run.
        own = {name: image for name, image in swaps.items() if name in names}
        if set(own.values()) == set(swaps.values()):
            swaps = own
        return self._command([path + colons + name], swaps or self._swaps)

    def _command(self, tests: list[str], swaps: Mapping[str, str]) -> str:
        images = [f"--neuron-image={name}={image}" for name, image in swaps.items()]
        # Without it, the test would skip on a host with no cores, and seem to be mended.
        words = self._quoted([*tests, "--neuron-require", *images])
        # As the gate runs it, which puts the current folder on the path.
        return " ".join(["python -m pytest", *words, *self._options])

    def _quoted(self, words: Iterable[str]) -> list[str]:
        return [shlex.quote(self._flags(redact(word))) for word in words]


def _without(words: list[str], paths: list[str]) -> list[str]:
    """An option may have the same word for its value, as in `tests --cov tests`."""
    words = list(words)
    for path in paths:
        places = [place for place, word in enumerate(words) if word == path]
        alone = [at for at in places if not at or not re.fullmatch("-[^=]*", words[at - 1])]
        if places:
            del words[(alone or places)[-1]]
    return words


def _kept(words: list[str]) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        name, equals, _ = word.partition("=")
        if _DROPPED_WITH_A_VALUE.fullmatch(name):
            if not equals:
                next(rest, None)
        elif not _DROPPED.fullmatch(word):
            yield word
