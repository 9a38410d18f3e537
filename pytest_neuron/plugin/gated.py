"""What changes in a run that `pytest-neuron gate` started."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_neuron.plugin import options
from pytest_neuron.settings import Given, Settings, read_settings


@dataclass(frozen=True)
class GatedRun:
    """One side of a gate. It is a pytest plugin too, which narrows the run."""

    # Each is a list of NAME=IMAGE. In the baseline's run they are equal.
    baseline: tuple[str, ...]
    own: tuple[str, ...]
    # The ids of the tests to measure again. On the command line they would add to the user's paths.
    only: frozenset[str]

    @classmethod
    def of(cls, config: pytest.Config) -> GatedRun | None:
        text = config.known_args_namespace.neuron_gate
        if text is None:
            return None
        orders = json.loads(text)
        only = frozenset(config.known_args_namespace.neuron_only)
        return cls(tuple(orders["baseline"]), tuple(orders["own"]), only)

    @property
    def images(self) -> Mapping[str, str]:
        """Those that the gate gave this side."""
        return _read(self.own)

    def settings(self, config: pytest.Config) -> Settings:
        """Reads the project's settings as a plain run would, and lays the gate's images on top."""
        # Any flag would hide the variable and the ini key, so the gate's own are taken out.
        flags = config.known_args_namespace
        flags.neuron_image = [
            one for one in flags.neuron_image or () if one not in self.own
        ] or None
        settings = read_settings(options.gather(config))
        swaps = swaps_for(settings.image, _read(self.baseline), self.images)
        return dataclasses.replace(settings, image=swaps, keeps_every_log=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if self.only:
            others = [item for item in items if item.nodeid not in self.only]
            config.hook.pytest_deselected(items=others)
            items[:] = [item for item in items if item.nodeid in self.only]


def swaps_for(
    project: Mapping[str, str], baseline: Mapping[str, str], own: Mapping[str, str]
) -> dict[str, str]:
    """Gives the swaps by which all that would run a baseline's image runs this side's."""
    before = {**project, **baseline}
    successors: dict[str, set[str]] = {}
    for name in before.keys() & own.keys():
        successors.setdefault(before[name], set()).add(own[name])
    # Where two names share an image and then part, nothing tells which one a spec follows.
    replaced = {old: min(new) for old, new in successors.items() if len(new) == 1}
    swaps = {name: replaced.get(image, image) for name, image in project.items()}
    return {**swaps, **replaced, **own}


def _read(pairs: tuple[str, ...]) -> Mapping[str, str]:
    if not pairs:
        return {}
    return read_settings({"image": Given(pairs, "--neuron-image", Path.cwd())}).image
