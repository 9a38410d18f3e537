"""Decides at collection what each test needs, what skips, and which tests share a server."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import pytest

from pytest_neuron.backend.allocator import Fit
from pytest_neuron.backend.backend import Backend
from pytest_neuron.core.values import Need, name_needs
from pytest_neuron.errors import InputError, Unsuitable
from pytest_neuron.kinds.images import choose_image
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.plugin.fixture_graph import shared_launches
from pytest_neuron.plugin.requirements import Requirement, requirement_of
from pytest_neuron.settings import Settings
from pytest_neuron.util.files import printable
from pytest_neuron.util.ranges import count


@dataclass
class Plan:
    """What each Neuron test of this process needs, and whether the host can serve it."""

    requirements: dict[pytest.Item, Requirement] = field(default_factory=dict)
    skips: dict[pytest.Item, str] = field(default_factory=dict)
    # The logical cores of each test that will run.
    widths: dict[pytest.Item, int] = field(default_factory=dict)
    # For each test that will run, the wide fixtures through which it uses the factory.
    _launches: dict[pytest.Item, tuple[Hashable, ...]] = field(default_factory=dict)
    # The tests whose check ends its server.
    _last: set[pytest.Item] = field(default_factory=set)
    _known_groups: dict[Spec, Spec] = field(default_factory=dict)

    def fill(self, items: list[pytest.Item], backend: Backend) -> None:
        """Also marks the tests that skip, and puts those that share a server next to each other."""
        for known in (self.requirements, self.skips, self.widths, self._launches, self._last):
            known.clear()
        for item in items:
            self._read(item, backend)
        verdicts: dict[Requirement, Fit | str] = {}
        for item, requirement in self.requirements.items():
            if requirement not in verdicts:
                verdicts[requirement] = _fit_or_why_not(requirement, backend)
            verdict = verdicts[requirement]
            if isinstance(verdict, Fit):
                self.widths[item] = verdict.width
                self.requirements[item] = dataclasses.replace(requirement, fit=verdict)
                if requirement.uses_factory:
                    self._launches[item] = shared_launches(item)
            else:
                self.skips[item] = verdict
                # A mark, so that the skip is reported at the test's own line.
                item.add_marker(pytest.mark.skip(reason=verdict))
        if backend.settings.reorder:
            items[:] = [item for group in self._groups(items) for item in group]

    def _read(self, item: pytest.Item, backend: Backend) -> None:
        def as_it_will_run(spec: Spec) -> Spec:
            if spec._is_group:
                # Equal groups become one, so that a compose file is read once.
                return self._known_groups.setdefault(spec, spec)
            return backend.attached(spec)

        try:
            requirement = requirement_of(item, as_it_will_run)
            if "neuron_check" in getattr(item, "fixturenames", ()):
                self._read_check(item)
        except InputError as error:
            raise InputError(f"{item.nodeid}: {error}") from None
        if requirement and requirement.may_need_no_cores and backend.settings.attach:
            verdict = _fit_or_why_not(requirement, backend)
            if isinstance(verdict, str):
                requirement = requirement.without_cores(verdict)
        if requirement:
            self.requirements[item] = requirement

    def _read_check(self, item: pytest.Item) -> None:
        from pytest_neuron.plugin.checks import runs_last

        if runs_last(item):
            self._last.add(item)

    def server_key_of(self, item: pytest.Item | None) -> Hashable:
        """None for a test that will not use a shared server."""
        if item is None or item not in self.widths:
            return None
        return self.requirements[item].server_key

    def _groups(self, items: list[pytest.Item]) -> list[list[pytest.Item]]:
        """Tests that share servers, each group where its first test was; all others alone."""
        groups = _connected(items, self._shared_by)
        for group in groups:
            group.sort(key=lambda item: item in self._last)
            if self._holds_across_tests(group):
                by_server = _connected(group, self._marked_server_of)
                group[:] = [item for same in by_server for item in same]
        # A wide fixture keeps its cores until its scope ends, so other tests have them first.
        leasing = [group for group in groups if group[0] in self.widths]
        if not all(map(self._holds_across_tests, leasing)):
            groups.sort(key=self._holds_across_tests)
        return groups

    def _marked_server_of(self, item: pytest.Item) -> list[Hashable]:
        key = self.server_key_of(item)
        return [key] if key else []

    def _shared_by(self, item: pytest.Item) -> list[Hashable]:
        return [*self._marked_server_of(item), *self._launches.get(item, ())]

    def _holds_across_tests(self, group: list[pytest.Item]) -> bool:
        return any(self._launches.get(item) for item in group)

    def _leasing_groups(self, items: list[pytest.Item]) -> list[list[pytest.Item]]:
        return [group for group in self._groups(items) if group[0] in self.widths]

    def bind_to_servers(self, items: list[pytest.Item], by_group: bool) -> None:
        """Give each marked test its server. `by_group` is for xdist's `loadgroup`."""
        for number, group in enumerate(self._groups(items)):
            for item in group:
                # A marked test that doesn't name the fixture must not pass without its server.
                if self.server_key_of(item):
                    _add_fixture(item, "neuron_server")
                has_group = item.get_closest_marker("xdist_group")
                if by_group and self._shared_by(item) and not has_group:
                    item.add_marker(pytest.mark.xdist_group(f"neuron-server-{number}"))

    def units(self, items: list[pytest.Item]) -> list[tuple[int, list[int]]]:
        """For the scheduler: each group that needs cores, as its width and its tests' positions."""
        position = {item: index for index, item in enumerate(items)}
        units = []
        for group in self._leasing_groups(items):
            width = max(self.widths[item] for item in group)
            if self._holds_across_tests(group):
                width = 0  # unknown, and best left until last
            units.append((width, [position[item] for item in group]))
        return units

    # For --neuron-plan.

    def describe(self, items: list[pytest.Item], settings: Settings) -> Iterator[str]:
        groups = self._leasing_groups(items)
        for group in sorted(groups, key=lambda group: -self.widths[group[0]]):
            yield printable(_describe_step(self.requirements[group[0]], settings))
            yield from map(printable, _left_out_of(self.requirements[group[0]].server))
            for item in group:
                yield printable(self._describe_test(item, settings))
        for item, why in self.skips.items():
            yield printable(f"skip {item.nodeid}: {why}")
        servers = sum(1 for group in groups if self.requirements[group[0]].server)
        yield (
            f"{count(servers, 'shared server')}, {count(len(self.widths), 'Neuron test')} to run, "
            f"{len(self.skips)} to skip, {count(len(items) - len(self.requirements), 'other test')}"
        )

    def _describe_test(self, item: pytest.Item, settings: Settings) -> str:
        worker_cores = settings.worker_cores
        requirement = self.requirements[item]
        line = f"    {item.nodeid}"
        if requirement.server and requirement.own:
            line += f" (and {requirement.own.describe(settings.accelerator)} more)"
        # A bare marker takes whatever the worker has.
        is_bare = requirement.needs == [Need()]
        if worker_cores and not is_bare and self.widths[item] > worker_cores:
            line += f" (will fail: wider than --neuron-worker-cores={worker_cores})"
        return line


def _connected(
    items: list[pytest.Item], keys_of: Callable[[pytest.Item], list[Hashable]]
) -> list[list[pytest.Item]]:
    """Groups of tests that have a key in common, directly or through others, in their order."""
    joined_to: dict[Hashable, Hashable] = {}

    def root_of(key: Hashable) -> Hashable:
        while key in joined_to:
            key = joined_to[key]
        return key

    keys = {item: keys_of(item) or [item] for item in items}
    for first, *others in keys.values():
        for other in others:
            if root_of(other) != root_of(first):
                joined_to[root_of(other)] = root_of(first)
    groups: dict[Hashable, list[pytest.Item]] = {}
    for item in items:
        groups.setdefault(root_of(keys[item][0]), []).append(item)
    return list(groups.values())


def _add_fixture(item: pytest.Item, name: str) -> None:
    if isinstance(item, pytest.Function) and name not in item.fixturenames:
        item.fixturenames = [*item.fixturenames, name]


def _fit_or_why_not(requirement: Requirement, backend: Backend) -> Fit | str:
    try:
        return requirement.check(backend)
    except Unsuitable as why:
        return str(why)


def _left_out_of(spec: object) -> Iterator[str]:
    """What a server runs without, though its compose file or manifest has it."""
    parts = spec._parts() if isinstance(spec, Spec) and not spec.url else ()
    origins = [part._origin for part in parts if part._origin and part._origin.left_out]
    for file_name in dict.fromkeys(origin.file_name for origin in origins):
        names = [name for one in origins if one.file_name == file_name for name in one.left_out]
        yield f"  left out of {file_name}: {', '.join(dict.fromkeys(names))}"


def _describe_step(requirement: Requirement, settings: Settings) -> str:
    spec = requirement.server
    if requirement.only_attaches and not isinstance(spec, Spec):
        return "attach to the servers that these launch, with no cores"
    accelerator = settings.accelerator
    if spec is None and not requirement.own:
        return "lease what the fixtures ask of neuron_factory"
    if spec is None:
        return f"lease {name_needs(requirement.needs, accelerator)}"
    cores = name_needs(requirement.for_server, accelerator) or f"no {accelerator.core}s"
    if not isinstance(spec, Spec):
        return f"start the server from fixture {spec} on {cores}"
    if spec.url:
        return f"attach to {spec} at {spec.url}"
    line = f"start {spec} on {cores}"
    images = []
    for part in spec._parts():
        choice = choose_image(part, None, settings.image)
        if (part.image or choice.swap) and choice.name not in images:
            images.append(choice.name)
    if images:
        line += f", from {' and '.join(map(str, images))}"
    return line
