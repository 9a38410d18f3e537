"""Descriptions of servers: frozen, hashable values. Making one reads nothing from the disk."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from pytest_neuron.core.accelerators import Accelerator, accelerator_of
from pytest_neuron.core.engine_options import check_options
from pytest_neuron.core.launch import EMPTY_VOLUME, NAMED_VOLUME
from pytest_neuron.core.values import Need
from pytest_neuron.core.variables import LNC_VARIABLE, PINNING_VARIABLES
from pytest_neuron.errors import InputError, NoEvidence, hide_expected
from pytest_neuron.kinds import ids, placeholders
from pytest_neuron.kinds.base import ServerKind
from pytest_neuron.kinds.commands import with_variables
from pytest_neuron.kinds.deployments.deployed import DeploymentReader
from pytest_neuron.kinds.deployments.origin import Lifecycle, Origin
from pytest_neuron.kinds.inputs import Inputs, mounted
from pytest_neuron.util.frozen import FrozenMap
from pytest_neuron.util.ranges import parse_amount
from pytest_neuron.util.redaction import redact
from pytest_neuron.util.urls import parse_url
from pytest_neuron.util.words import split_line

__tracebackhide__ = hide_expected

Path = str | os.PathLike[str]
Words = str | Sequence[str | int | float | os.PathLike[str]]
AnySpec = TypeVar("AnySpec", bound="Spec")
# Stands for what a compose file says, on a host that has no Compose to read it.
UNREAD = "unread-compose-file"
NO_COMPOSE = (
    "needs Docker Compose 2 or later to read its file: install the docker-compose-plugin package, "
    "or put docker-compose on PATH (https://docs.docker.com/compose/install/linux/)"
)
_FROM_A_FILE = frozenset(
    ("model", "image", "command", "env", "volumes", "workdir", "docker", "cores", "devices", "port")
)


class Shape(NamedTuple):
    """What decides a compile. It names a compile cache, so any change to it empties them all."""

    model: object = None
    flavor: str | None = None
    command: Words | None = None
    args: Words = ()
    batch_size: int | None = None
    sequence_length: int | None = None
    dtype: str | None = None
    tensor_parallel: int | str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Spec:
    """What every kind of server takes. `docs/reference/api.md` describes each field."""

    # Its name in messages, in reports and in --neuron-image.
    kind: ClassVar[str]
    _kind_class: ClassVar[type[ServerKind[Any]]]
    _reader: ClassVar[DeploymentReader] = DeploymentReader()
    _is_job: ClassVar[bool] = False
    _is_group: ClassVar[bool] = False
    # What its kind starts as a host process, when it has no command.
    _host_programs: ClassVar[tuple[str, ...]] = ()
    # Those that only its file shows to be secrets. It is no field, so it doesn't affect equality.
    _secrets: ClassVar[tuple[str, ...]] = ()

    cores: int | str | None = None
    devices: int | str | None = None
    image: str | None = None
    env: Mapping[str, str | int | float | os.PathLike[str] | None] = field(default_factory=dict)
    args: Words = ()
    volumes: Mapping[Any, str] = field(default_factory=dict)
    workdir: Path | None = None
    load_timeout: float | None = None
    docker: Mapping[str, Any] = field(default_factory=dict)
    ports: Mapping[str, int | None] = field(default_factory=dict)
    url: str | None = None
    api_key: str | None = None
    # UNREAD or None. It is a field, so that `dataclasses.replace` keeps it.
    _unread: str | None = None
    # Both are None unless it was read from a file. Two files may describe the same server.
    _origin: Origin | None = field(default=None, compare=False)
    _lifecycle: Lifecycle | None = None

    def __new__(cls: type[AnySpec], *first: Any, **fields: Any) -> AnySpec:
        # Before anything can refuse the arguments, since the traceback would show them.
        _declare_secrets_in(fields, *first)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        try:
            self._normalise()
            self._declare_secrets()
            placeholders.check_named_ports(self._texts(), self.ports)
            self._need()
            hash(self)
        except InputError as error:
            raise InputError(f"{type(self).__name__}: {error}") from None
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"{type(self).__name__}: env, volumes, ports and docker take mappings of "
                f"plain values, and args a list or a string ({error})"
            ) from None

    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __getattribute__(self, name):
            """Refuse to show a test the empty fields of a file that could not be read."""
            is_unknown = name in _FROM_A_FILE and self._unread
            if is_unknown and not _only_passes_it_on(sys._getframe(1)):
                raise NoEvidence(f"this spec's {name} is unknown, since it {NO_COMPOSE}")
            return object.__getattribute__(self, name)

    @classmethod
    def from_compose(
        cls: type[AnySpec], path: Path, service: str | None = None, **overrides: Any
    ) -> AnySpec:
        """The spec of a service in a compose file. Keywords replace, or add to, what it says."""
        from pytest_neuron.kinds.deployments.from_compose import spec_of_service

        _declare_secrets_in(overrides)
        return spec_of_service(cls, path, service, overrides)

    @classmethod
    def from_manifest(
        cls: type[AnySpec], path: Path, name: str | None = None, **overrides: Any
    ) -> AnySpec:
        """The spec of a Pod, Deployment or StatefulSet. Keywords replace, or add to, its own."""
        from pytest_neuron.kinds.deployments.from_manifest import spec_arguments

        _declare_secrets_in(overrides)
        if cls._is_group:
            raise InputError("a manifest gives one server; call from_manifest for each member")
        return cls(**spec_arguments(cls._reader, path, name, overrides))

    # The rest is for the plugin, any package of which may use it.

    def _needs(self) -> list[Need]:
        """The cores that it runs on. An attached server needs none, and nor does `cores=0`."""
        if self.url or self._has_no_cores():
            return []
        job = self._job()
        if job is None:
            return [self._own_need()]
        return [dataclasses.replace(self._own_need(), earlier=job._own_need())]

    def _why_not(self, runtime: str) -> str | None:
        """The reason to skip it in the runtime of this name, whatever cores the host has."""
        for part in self._parts():
            if part._unread:
                return f"{self} {NO_COMPOSE}"
            has_a_file_s_command = part._origin and part._origin.has_its_command
            if has_a_file_s_command and runtime == "process" and not part.url:
                from pytest_neuron.kinds.deployments.on_host import why_not_on_the_host

                why = why_not_on_the_host(part)
                if why:
                    return why
        return None

    def _accelerators(self) -> tuple[Accelerator, ...]:
        """Those that it can run on. Empty if only its test's `family` can tell."""
        if self._origin and self._origin.family:
            return (accelerator_of(self._origin.family),)
        return self._kind_class.accelerators(self)

    def _has_no_cores(self) -> bool:
        return type(self.cores) is int and self.cores == 0

    def _own_need(self) -> Need:
        """Without that of its job."""
        return self._need()

    def _job(self) -> Spec | None:
        """The job that makes its model."""
        return None

    def _parts(self) -> Iterator[Spec]:
        """Every spec that its launch runs, in that order."""
        job = self._job()
        if job:
            yield job
        yield self

    def _has_a_port(self) -> bool:
        """False if it is known to take no requests."""
        return not self._is_job

    def _texts(self) -> list[str]:
        """Its words and its variables' values, where placeholders may stand."""
        return [str(text) for text in (*self._words(), *self.env.values()) if text]

    def inputs(self, in_container: bool) -> Inputs:
        """What its start reads, with that of all its parts, and what can't be known."""
        inputs = mounted(self.volumes, self.docker)
        if in_container:
            return inputs
        from pytest_neuron.kinds.host_inputs import HostCommand

        command = HostCommand(self.env, self.workdir, self.volumes)
        return inputs + command.inputs(self._words(), self._host_programs)

    def shape(self) -> Shape:
        """What decides a compile."""
        return Shape(command=getattr(self, "command", None), args=self.args)

    def _resolved(self: AnySpec, job_output: str | None = None) -> AnySpec:
        """The spec with what only the disk can tell settled, for a launch that starts now."""
        return self

    def _words(self) -> list[str]:
        """Its command, if it has one, and its arguments."""
        command = getattr(self, "command", None) or ()
        return [str(word) for word in (*command, *self.args)]

    def _command_as_read(self) -> list[str]:
        """Its command with its script's variables replaced, for reading. No container gets it."""
        return with_variables(getattr(self, "command", None) or (), self.env)

    def _declare_secrets(self) -> None:
        """Have its secrets, and those of this process, masked for the rest of the run."""
        redact.add(*self._secrets)
        _declare_secrets_in(vars(self))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _normalise(self) -> None:
        env = {name: _variable(name, value) for name, value in self.env.items()}
        volumes = dict(_volume(source, target) for source, target in self.volumes.items())
        self._set("env", FrozenMap(env))
        self._set("args", split_words(self.args))
        self._set("volumes", FrozenMap(volumes))
        self._set("docker", FrozenMap(self.docker))
        if self.workdir:
            self._set("workdir", os.fspath(self.workdir))
        check_options(self.docker, "docker")
        if self.image is not None and not (isinstance(self.image, str) and self.image.strip()):
            raise InputError(
                f"image={self.image!r} is not an image's name; leave it out for the default"
            )
        check_seconds("load_timeout", self.load_timeout)
        self._normalise_address()
        self._set("ports", FrozenMap(self.ports))
        for name, port in self.ports.items():
            if not re.fullmatch(placeholders.PORT_NAME, str(name)):
                raise InputError(f"ports has {name!r:.40}; give names, as in {{'metrics': None}}")
            check_count("port", port)

    def _normalise_address(self) -> None:
        if self.api_key is not None:
            # A key that was read from a file ends in a newline.
            self._set("api_key", str(self.api_key).strip())
            if not re.fullmatch(r"[!-~]+", str(self.api_key)):
                raise InputError("api_key is empty, or has characters that no header can carry")
        if self.url is None:
            return
        if self._is_job:
            raise InputError("a job runs to its end, so there is nothing to attach to")
        self._set("url", parse_url(self.url))
        self._kind_class.for_url(str(self.url))

    def _need(self) -> Need:
        """As far as the fields alone tell."""
        if self.cores is not None and self.devices is not None:
            raise InputError("give cores or devices, not both")
        lnc = self.env.get(LNC_VARIABLE)
        if lnc not in (None, "1", "2"):
            raise InputError(f"{LNC_VARIABLE}={lnc!r} is not 1 or 2")
        has_count = self.cores is not None and not self._has_no_cores()
        return Need(
            cores=parse_amount(self.cores, "cores") if has_count else None,
            devices=None if self.devices is None else parse_amount(self.devices, "devices"),
            lnc=int(str(lnc)) if lnc else None,
            server=True,
            collective=False,
        )

    def _name(self) -> str:
        """What messages and reports call it."""
        return self.kind

    def _stated(self) -> dict[str, Any]:
        """The fields that tell it from another spec in a test's id."""
        fields = ids.stated_fields(self)
        if self._origin:
            # An upgrade edits the file's image, and its tests must keep their ids.
            fields.pop("image", None)
            fields["file"] = os.path.basename(self._origin.file_name)
        return fields

    def __str__(self) -> str:
        """Its id in a test's name, so that `ids=str` tells specs apart."""
        return ids.id_from(self._name(), self._stated())

    def __format__(self, format_spec: str) -> str:
        """Its short name, for messages."""
        return format(self._name(), format_spec)

    def __repr__(self) -> str:
        stated = []
        for one in sorted(dataclasses.fields(self), key=lambda one: bool(one.kw_only)):
            value = getattr(self, one.name)
            if one.name == "api_key" and value:
                value = "***"
            if one.name in ("_origin", "_lifecycle"):
                continue
            if value != one.default and (value or value in (False, 0)):
                stated.append(f"{one.name}={value!r}")
        return redact(f"{type(self).__name__}({', '.join(stated)})")


def _only_passes_it_on(reader: FrameType) -> bool:
    """Whether the code that reads a field is the plugin's, or copies or compares a whole spec."""
    package = reader.f_globals.get("__name__", "").partition(".")[0]
    if package == "dataclasses":
        return "replace" in reader.f_code.co_name
    return package == "pytest_neuron" or reader.f_code.co_name in ("__eq__", "__hash__")


def _declare_secrets_in(fields: Mapping[str, object], *first: object) -> None:
    """Have the secrets among a spec's arguments masked. These may be of any type, or misspelt."""
    redact.add_env(os.environ)
    redact.add_env(fields)
    env = fields.get("env")
    if isinstance(env, Mapping):
        redact.add_env(env)
    words: list[object] = []
    for value in (*first, fields.get("command"), fields.get("args"), env):
        if isinstance(value, str):
            words.append(value)
        elif isinstance(value, list | tuple):
            words += value
    redact.add_flags(word for word in words if isinstance(word, str))


def core_count(need: Need) -> int | None:
    """How many cores a need states, by a count or by ids."""
    if isinstance(need.cores, tuple):
        return len(need.cores)
    return need.cores


def check_count(name: str, value: object) -> None:
    most = 65535 if name == "port" else 1 << 30
    if value is not None and (type(value) is not int or not 1 <= value <= most):
        raise InputError(f"{name}={value!r} is not a whole number from 1 to {most}")


def check_seconds(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 < value < 1e7):
        raise InputError(f"{name}={value!r} is not a positive number of seconds, such as 600")


def split_words(words: Words) -> tuple[str, ...]:
    if not isinstance(words, str):
        return tuple(map(str, words))
    return tuple(split_line(words))


def _variable(name: str, value: object) -> str | None:
    if name in PINNING_VARIABLES and value is not None:
        raise InputError(f"{name} comes from the lease; ask for those cores with cores='4-5'")
    if not name or "=" in name or "\0" in f"{name}{value}":
        raise InputError(f"env has a variable that no process can be given: {name!r}")
    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _volume(source: Path, target: object) -> tuple[str, str]:
    target = str(target)
    if not re.fullmatch(r"/[^:]*(:ro|:rw)?", target):
        raise InputError(f"the volume target {target!r} is not like '/data' or '/data:ro'")
    if os.fspath(source).startswith((NAMED_VOLUME, EMPTY_VOLUME)):
        return os.fspath(source), target
    return os.path.abspath(os.path.expanduser(source)), target
