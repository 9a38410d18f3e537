"""What a test's markers and fixtures ask of the host."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable
from typing import Any

import pytest

from pytest_neuron.backend.allocator import Fit
from pytest_neuron.backend.backend import Backend, needs_of
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.errors import InputError
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.plugin import fixture_graph
from pytest_neuron.plugin.marks import FOREIGN, stated_by
from pytest_neuron.plugin.options import FIXTURES
from pytest_neuron.util.ranges import parse_amount

_FAMILY = re.compile(r"(inf|trn)[1-9][a-z]{0,3}|nvidia")
_ON_THIS_MACHINE = {"neuron_lease", "neuron_container"}
_ON_OWN_CORES = {"neuron_launch", *_ON_THIS_MACHINE}


@dataclasses.dataclass(frozen=True)
class Requirement:
    """The cores, the server and the kind of host that one test needs."""

    # The test's own cores, and the shared server's. A user of the factory may have neither.
    own: Need | None = None
    for_server: tuple[Need, ...] = ()
    # A spec, or the name of a fixture that returns one.
    server: Spec | str | None = None
    # Tells apart the values of a parametrised fixture.
    variant: Hashable = None
    constraints: Constraints = dataclasses.field(default_factory=Constraints)
    uses_factory: bool = False
    # Whether its cores are only for specs that collection can't see, which may be attached.
    may_need_no_cores: bool = False
    # Whether it runs without cores; and if that is for want of them, the reason to skip a start.
    only_attaches: bool = False
    lacks: str | None = None
    fixtures: frozenset[str] = frozenset()
    # How the host will serve it, once that has been checked.
    fit: Fit | None = None

    @property
    def needs(self) -> list[Need]:
        if self.own:
            return [*self.for_server, self.own]
        return list(self.for_server)

    @property
    def server_key(self) -> Hashable:
        """Equal for tests that can share a server."""
        return self.server and (self.server, self.for_server, self.variant, self.fit)

    def without_cores(self, lacks: str | None = None) -> Requirement:
        return Requirement(
            server=self.server,
            variant=self.variant,
            constraints=self.constraints,
            uses_factory=self.uses_factory,
            only_attaches=True,
            lacks=lacks,
        )

    def check(self, backend: Backend) -> Fit:
        """Raises `Unsuitable`, with the reason to skip."""
        if isinstance(self.server, Spec):
            backend.check_runtime(self.server, self.constraints)
        if not self._needs_the_host(may_attach=bool(backend.settings.attach)):
            return Fit()
        has_bare_lease = self.own is not None and "neuron_launch" not in self.fixtures
        for_pytest = has_bare_lease or not _ON_THIS_MACHINE.isdisjoint(self.fixtures)
        return backend.check(self.needs, self.constraints, for_pytest)

    def _needs_the_host(self, may_attach: bool) -> bool:
        if self.needs:
            return True
        if isinstance(self.server, Spec):
            return not self.server.url
        # Only a launch shows whether the factory is given a spec that needs it.
        is_choosy = bool(self.constraints.families or self.constraints.real)
        return is_choosy and not (may_attach or self.only_attaches)


def requirement_of(item: pytest.Item, attached: Callable[[Spec], Spec]) -> Requirement | None:
    """None for a test that has nothing to do with Neuron. `attached` gives a spec its URL."""
    requirement = _as_stated(item, attached)
    if requirement is None:
        return None
    server = requirement.server
    on_own_cores = _ON_OWN_CORES.intersection(getattr(item, "fixturenames", ()))
    has_unseen_specs = isinstance(server, str) or "neuron_launch" in on_own_cores
    starts_a_server = isinstance(server, Spec) and not server.url
    needs_cores = starts_a_server or not on_own_cores <= {"neuron_launch"}
    if not requirement.only_attaches:
        may_need_no_cores = has_unseen_specs and not needs_cores
        return dataclasses.replace(requirement, may_need_no_cores=may_need_no_cores)
    if needs_cores or not (server or on_own_cores or requirement.uses_factory):
        raise InputError(
            "the neuron marker: cores=0 is for a test that only attaches to servers; "
            "give a count from 1, or give the test's specs a url"
        )
    return requirement.without_cores()


def _as_stated(item: pytest.Item, attached: Callable[[Spec], Spec]) -> Requirement | None:
    marks = list(stated_by(item, "neuron"))
    servers = [arguments["spec"] for arguments in stated_by(item, "neuron_server")]
    # A check needs no cores but its server's.
    named = FIXTURES.intersection(getattr(item, "fixturenames", ())) - {"neuron_check"}
    fixtures = {name for name in named if fixture_graph.is_ours(item, name)}
    if not (marks or fixtures or servers):
        return None

    marked = dataclasses.replace(_read_marks(marks), fixtures=frozenset(fixtures))
    if "neuron_factory" in fixtures:
        marked = dataclasses.replace(marked, uses_factory=True)
    params = getattr(getattr(item, "callspec", None), "params", {})
    if "neuron_server" in fixtures and "neuron_server" in params:
        servers.append(params["neuron_server"])
    if servers:
        server = servers[-1]
        if isinstance(server, Spec):
            server = attached(server)
        return _with_server(marked, server, params)
    if "neuron_server" in fixtures:
        raise InputError(
            "the neuron_server fixture needs @pytest.mark.neuron_server(spec) to say which server"
        )
    assert marked.own
    has_own = marked.own.cores or marked.own.devices or fixtures & _ON_OWN_CORES
    if marked.uses_factory and not has_own:
        return dataclasses.replace(marked, own=None)
    return marked


def _with_server(marked: Requirement, server: object, params: dict[str, Any]) -> Requirement:
    need = marked.own
    assert need
    if isinstance(server, str):
        if not server.isidentifier():
            raise InputError(
                f"neuron_server({server!r}) is not a fixture's name; for a model, give a spec "
                f"such as VLLM({server!r})"
            )
        # By identity: a fixture's parameter need not be hashable.
        variant = id(params.get(server))
        return dataclasses.replace(
            marked, own=None, for_server=(need,), server=server, variant=variant
        )
    if not isinstance(server, Spec):
        raise InputError(
            "neuron_server takes a spec, such as VLLM(...), or a fixture's name, not "
            f"{type(server).__name__}"
        )

    if server._is_job:
        raise InputError(
            f"{server} is no server: make it a server's model, or use neuron_launch.run(job)"
        )
    for_server = tuple(needs_of(server, marked.constraints))
    lnc = need.lnc or min((one.lnc for one in for_server if one.lnc), default=None)
    own = None
    if need.cores or need.devices:
        own = dataclasses.replace(need, lnc=lnc)
    return dataclasses.replace(marked, own=own, for_server=for_server, server=server)


def _read_marks(marks: list[dict[str, Any]]) -> Requirement:
    """A function's marker refines its class's and its module's."""
    stated: dict[str, Any] = {}
    for arguments in marks:
        if arguments.get("cores") is not None and arguments.get("devices") is not None:
            raise InputError("the neuron marker takes cores or devices, not both")
        if arguments.keys() & {"cores", "devices"}:
            stated |= {"cores": None, "devices": None}
        stated |= arguments
    only_attaches = type(stated.get("cores")) is int and stated["cores"] == 0
    try:
        need = _read_need(stated | {"cores": None} if only_attaches else stated)
        families = _read_families(stated.get("family"))
        constraints = Constraints(families, _read_switch("real", stated), need.lnc)
        return Requirement(own=need, constraints=constraints, only_attaches=only_attaches)
    except InputError as error:
        raise InputError(f"the neuron marker: {error}. {FOREIGN}") from None


def _read_need(stated: dict[str, Any]) -> Need:
    amounts = {}
    for name in ("cores", "devices"):
        if stated.get(name) is not None:
            amounts[name] = parse_amount(stated[name], name)
    lnc = stated.get("lnc")
    if lnc is not None and (type(lnc) is not int or lnc not in (1, 2)):
        raise InputError(f"lnc={lnc!r} is not 1 or 2")
    return Need(amounts.get("cores"), amounts.get("devices"), lnc)


def _read_switch(name: str, stated: dict[str, Any]) -> bool:
    value = stated.get(name, False)
    if not isinstance(value, bool):
        raise InputError(f"{name}={value!r} is not True or False")
    return value


def _read_families(family: object) -> tuple[str, ...]:
    if family is None:
        return ()
    text = str(family)
    if isinstance(family, list | tuple | set | frozenset):
        text = " ".join(map(str, family))
    names = sorted(text.lower().replace(",", " ").split())
    if not names or not all(map(_FAMILY.fullmatch, names)):
        raise InputError(
            f"family={family!r} is not a name such as 'inf2', 'trn2' or 'nvidia', or a list of them"
        )
    return tuple(names)
