"""Groups: several servers that are leased, started and stopped as one."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_neuron.core.values import Need
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds import references
from pytest_neuron.kinds.deployments.compose.request import ComposeRequest
from pytest_neuron.kinds.ids import stated_fields
from pytest_neuron.kinds.inputs import Inputs
from pytest_neuron.kinds.roles import MOST_MEMBERS, Condition, GroupLayout, Role, Stage
from pytest_neuron.kinds.spec import NO_COMPOSE, Path, Spec
from pytest_neuron.util.files import shorten

__tracebackhide__ = hide_expected

_EXAMPLE = "as in Group({'a': SPEC, 'b': SPEC}, {'router': SPEC})"


@dataclass(frozen=True, init=False, repr=False)
class Group(Spec):
    """Stages of named specs. A stage starts once the one before it is ready."""

    kind = "group"
    _is_group = True
    # Whether `{NAME.url}` and its like are filled in.
    has_references = True

    stages: tuple[Stage, ...] = ()
    # The member that is sent the requests.
    entry: str = ""

    def __init__(self, *stages: Mapping[str, Spec], entry: str | None = None) -> None:
        self._set("stages", stages)
        self._set("entry", entry)
        super().__init__()

    def _normalise(self) -> None:
        super()._normalise()
        self._set("stages", tuple(_read_stage(stage) for stage in self.stages))
        names = [name for stage in self.stages for name, _ in stage]
        _check_names(names)
        members = self._members()
        if self.entry is None:
            self._set("entry", names[-1])
        if self.entry not in members:
            raise InputError(f"entry={self.entry!r} is not one of: {', '.join(members)}")
        if members[self.entry]._is_job:
            raise InputError(f"{self.entry} is a job, and takes no requests; give entry=NAME")
        references.check(members)
        _check_ids(members)

    @classmethod
    def from_compose(  # type: ignore[override]
        cls,
        path: Path | Sequence[Path],
        entry: str | None = None,
        *,
        profiles: str | Sequence[str] = (),
        ignore: str | Sequence[str] = (),
        variables: Mapping[str, object] | None = None,
        services: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Group:
        """All the services of a compose project. It is read once a test needs it."""
        request = ComposeRequest.of(path, entry, profiles, ignore, variables or {}, services or {})
        return ComposeGroup(request)

    # These are for the plugin, and not part of the public API.

    def _members(self) -> dict[str, Spec]:
        """By name, in the order of their start."""
        return {name: spec for stage in self.stages for name, spec in stage}

    def _roles(self) -> dict[str, Role]:
        """Each member waits until the whole stage before it is ready."""
        roles: dict[str, Role] = {}
        earlier: Stage = ()
        for stage in self.stages:
            role = Role(waits_for=tuple((name, Condition.READY) for name, _ in earlier))
            roles |= {name: role for name, _ in stage}
            earlier = stage
        return roles

    def _needs(self) -> list[Need]:
        return [need for member in self._members().values() for need in member._needs()]

    def _parts(self) -> Iterator[Spec]:
        for member in self._members().values():
            yield from member._parts()

    def inputs(self, in_container: bool) -> Inputs:
        inputs = Inputs()
        for member in dict.fromkeys(self._members().values()):
            inputs += member.inputs(in_container)
        # The group's own volumes start empty.
        own = {name for role in self._roles().values() for name in role.setup.volumes}
        others = tuple(name for name in inputs.named_volumes if name not in own)
        return dataclasses.replace(inputs, named_volumes=others)

    def _name(self) -> str:
        return shorten(f"{self.kind} of {', '.join(self._members())}", 80)

    def __repr__(self) -> str:
        stages = ", ".join(repr(dict(stage)) for stage in self.stages)
        return f"Group({stages}, entry={self.entry!r})"


class ComposeGroup(Group):
    """A group whose members are read from its files at their first use, and only once."""

    has_references = False
    # A keeper is sent only what was read, since the request may hold a test's own functions.
    request: ComposeRequest | None = None
    _path: str

    def __init__(self, request: ComposeRequest) -> None:
        self._set("request", request)
        self._set("_path", request.paths[0])
        Spec.__init__(self)

    def _normalise(self) -> None:
        Spec._normalise(self)

    @functools.cached_property
    def _layout(self) -> GroupLayout | None:
        """None without Compose."""
        from pytest_neuron.kinds.deployments.compose.layout import read_layout

        assert self.request
        return read_layout(self.request)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self._layout.stages if self._layout else ()

    @property
    def entry(self) -> str:
        return self._layout.entry if self._layout else ""

    def _roles(self) -> dict[str, Role]:
        return self._layout.roles if self._layout else {}

    def _why_not(self, runtime: str) -> str | None:
        if self._layout is None:
            return f"{self} {NO_COMPOSE}"
        if runtime == "process":
            return f"{self} needs --neuron-runtime=docker or kubernetes, for its services' names"
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComposeGroup) and other.request == self.request

    def __hash__(self) -> int:
        return hash(self.request)

    def _stated(self) -> dict[str, Any]:
        return stated_fields(self.request) if self.request else {}

    def _name(self) -> str:
        folder, name = os.path.split(self._path)
        return shorten(f"{self.kind} of {os.path.basename(folder)}/{name}", 80)

    def __repr__(self) -> str:
        return f"Group.from_compose({self._path!r})"


def _read_stage(given: object) -> Stage:
    if not isinstance(given, Mapping) or not given:
        raise InputError(f"each stage is a dict of at least one named spec, {_EXAMPLE}")
    for name, member in given.items():
        if not isinstance(member, Spec):
            raise InputError(f"{name!r} is {type(member).__name__}, and no spec such as VLLM(...)")
        if member._is_group:
            raise InputError(f"{name} is a group itself; give its members as members of this one")
        if member.url:
            raise InputError(f"{name} has a url, and a group starts all its members; leave it out")
    return tuple(given.items())


def _check_ids(members: Mapping[str, Spec]) -> None:
    """No host could serve two members that name one core, so that must not pass for a skip."""
    holders: dict[str, str] = {}
    for name, member in members.items():
        need = member._need()
        for noun, ids in (("core", need.cores), ("device", need.devices)):
            if not isinstance(ids, tuple):
                continue
            for number in ids:
                other = holders.setdefault(f"{noun} {number}", name)
                if other != name:
                    raise InputError(f"{other} and {name} both name {noun} {number}; give counts")


def _check_names(names: list[str]) -> None:
    if not names:
        raise InputError(f"it has no member; give some, {_EXAMPLE}")
    if len(names) > MOST_MEMBERS:
        raise InputError(f"it has {len(names)} members, and the limit is {MOST_MEMBERS}")
    seen = set()
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(references.MEMBER_NAME, name)):
            raise InputError(
                f"{name!r:.70} can't be a member's name, which is its host name too; use up to 63 "
                "letters, digits, dots, hyphens and underscores"
            )
        if name == "ports":
            raise InputError("{ports.NAME} is a placeholder, so give the member another name")
        if name.lower() in seen:
            raise InputError(f"two members are called {name}; rename one")
        seen.add(name.lower())
