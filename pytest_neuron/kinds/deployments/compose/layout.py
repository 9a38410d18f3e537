"""Turns a whole compose project into the members of a group."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_neuron.core.commons import MemberSetup
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds.deployments.compose import members
from pytest_neuron.kinds.deployments.compose.config import Project, read_project
from pytest_neuron.kinds.deployments.compose.members import blaming
from pytest_neuron.kinds.deployments.compose.placement import Placed, place
from pytest_neuron.kinds.deployments.compose.plain_kinds import PlainService, has_health_check
from pytest_neuron.kinds.deployments.compose.request import ComposeRequest
from pytest_neuron.kinds.deployments.compose.service import keys_left_out
from pytest_neuron.kinds.deployments.deployed import ignored
from pytest_neuron.kinds.deployments.origin import Origin
from pytest_neuron.kinds.roles import MOST_MEMBERS, Condition, GroupLayout, Role
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.util.frozen import FrozenMap, thaw
from pytest_neuron.util.redaction import SecretText, redact

__tracebackhide__ = hide_expected

_CONDITIONS = {
    "service_started": Condition.STARTED,
    "service_healthy": Condition.HEALTHY,
    "service_completed_successfully": Condition.READY,
}


def read_layout(request: ComposeRequest) -> GroupLayout | None:
    """None if Compose is not installed."""
    paths = [Path(path) for path in request.paths]
    with_env_files = "env_file" not in request.ignore
    try:
        project = read_project(paths, request.profiles, request.variables, with_env_files)
        if project is None:
            return None
        return _Reader(project, request).layout()
    except InputError as error:
        raise InputError(redact(f"{request.paths[0]}: {error}")) from None


class _Reader:
    """Reads one project, with what the caller has said of its services."""

    def __init__(self, project: Project, request: ComposeRequest) -> None:
        self._project = project
        self._file_name = Path(request.paths[0]).name
        names = list(project.services)
        if not names:
            raise InputError("it has no service; does it need profiles=[...]?")
        _check_known(request.services, names, "services=")
        self._overrides = {name: _overrides_of(name, request) for name in names}
        self._services: dict[str, Placed] = {}
        for name in names:
            with blaming(name):
                placed = place(project, name, self._overrides[name]["ignore"])
            if placed.replicas:
                self._services[name] = placed
        total = sum(placed.replicas for placed in self._services.values())
        if total > MOST_MEMBERS:
            raise InputError(f"it has {total} containers, and the limit is {MOST_MEMBERS}")
        self._entry = request.entry or self._only_front()
        _check_known([self._entry], list(self._services), "entry=")

    def _only_front(self) -> str:
        behind = {name for placed in self._services.values() for name in placed.depends_on}
        fronts = [
            name
            for name, placed in self._services.items()
            if name not in behind and (placed.service.ports or len(self._services) == 1)
        ]
        if len(fronts) != 1:
            choices = ", ".join(self._services)
            raise InputError(f"say with entry= which service takes the requests: {choices}")
        return fronts[0]

    def layout(self) -> GroupLayout:
        specs = self._specs()
        secrets = self._secrets()
        for name, spec in specs.items():
            spec._set("_secrets", secrets)
            ignore = self._overrides[name]["ignore"]
            left_out = keys_left_out(self._project, name, ignore, is_alone=False)
            family = self._services[name].service.family
            origin = Origin(self._file_name, has_its_command=True, left_out=left_out, family=family)
            spec._set("_origin", origin)
        servers = {name: one for name, one in self._services.items() if not specs[name]._is_job}
        members.refuse_shared_cores(servers, self._overrides)
        stages = []
        roles = {}
        for services in self._in_order():
            stage = []
            for service in services:
                for name in self._containers_of(service):
                    if name in roles:
                        raise InputError(f"a service and a replica are both called {name}")
                    roles[name] = self._role_of(service, specs[service])
                    stage.append((name, specs[service]))
            stages.append(tuple(stage))
        entry = self._containers_of(self._entry)[0]
        return GroupLayout(tuple(stages), roles, entry)

    def _specs(self) -> dict[str, Spec]:
        specs: dict[str, Spec] = {}
        # The entry comes last, since its API depends on the others.
        for name in sorted(self._services, key=lambda name: name == self._entry):
            placed = self._services[name]
            overrides = self._overrides[name]
            with blaming(name):
                must_end = self._is_awaited(name, Condition.READY)
                spec_class = members.class_of(placed, overrides, must_end)
                if name == self._entry and spec_class._is_job:
                    raise InputError("it is a job, and takes no requests; give another entry=")
                if name == self._entry and spec_class is PlainService:
                    overrides = members.as_entry_to(specs.values(), overrides)
                specs[name] = self._spec_of(name, placed, spec_class, overrides)
        return specs

    def _spec_of(
        self, name: str, placed: Placed, spec_class: type[Spec], overrides: dict[str, Any]
    ) -> Spec:
        is_awaited = self._is_awaited(name, Condition.HEALTHY)
        if is_awaited and "healthcheck" not in placed.options:
            # An empty test stands for the image's own.
            options = {"healthcheck": {"test": []}, **overrides.get("docker", {})}
            overrides = overrides | {"docker": options}
        spec = members.spec_of(placed, spec_class, overrides)
        if is_awaited and not has_health_check(spec):
            raise InputError("another service waits until it is healthy, and its check is disabled")
        return spec

    def _is_awaited(self, name: str, condition: Condition) -> bool:
        stated = [placed.depends_on.get(name, "") for placed in self._services.values()]
        return condition in map(_CONDITIONS.get, stated)

    def _in_order(self) -> Iterator[list[str]]:
        """Compose has refused a file whose services wait for each other."""
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for name, placed in self._services.items():
            sorter.add(name, *(placed.depends_on.keys() & self._services.keys()))
        sorter.prepare()
        while sorter.is_active():
            ready = sorted(sorter.get_ready())
            sorter.done(*ready)
            yield ready

    def _containers_of(self, service: str) -> list[str]:
        replicas = self._services[service].replicas if service in self._services else 0
        if replicas == 1:
            return [service]
        return [f"{service}-{number + 1}" for number in range(replicas)]

    def _role_of(self, service: str, spec: Spec) -> Role:
        placed = self._services[service]
        waits_for = []
        for other, condition in placed.depends_on.items():
            waits_for += [(name, _CONDITIONS[condition]) for name in self._containers_of(other)]
        names = [service]
        for peer in self._services.values():
            names += [alias for alias, target in peer.links.items() if target == service]
        networks = {name: (*names, *aliases) for name, aliases in placed.networks.items()}
        files = FrozenMap(placed.service.files)
        setup = MemberSetup(FrozenMap(networks), placed.own_volumes, files)
        is_checked = has_health_check(spec) and not spec._is_job
        return Role(tuple(waits_for), is_checked, setup)

    def _secrets(self) -> tuple[SecretText, ...]:
        of_files = [one for placed in self._services.values() for one in placed.service.secrets]
        return (*of_files, *self._project.secrets())


def _overrides_of(name: str, request: ComposeRequest) -> dict[str, Any]:
    overrides: dict[str, Any] = thaw(request.services.get(name, {}))
    own = ignored(overrides)
    if "env_file" in own and "env_file" not in request.ignore:
        raise InputError(
            "Compose reads the env files of all services or none; "
            "pass ignore=['env_file'] to from_compose itself"
        )
    overrides["ignore"] = [*request.ignore, *own]
    return overrides


def _check_known(given: Sequence[str] | Mapping[str, Any], names: list[str], where: str) -> None:
    for name in given:
        if name not in names:
            raise InputError(
                f"{where} names {name!r}, which is not one of: {', '.join(names)}. "
                "A service in a profile needs profiles=[...]"
            )
