"""Turns one service of a whole compose project into the spec of a group's member."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pytest_neuron.core.variables import CORE_COUNT_VARIABLE, HOOK_DEVICES, PINNING_VARIABLES
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.deployments.compose.placement import Placed
from pytest_neuron.kinds.deployments.compose.plain_kinds import (
    PlainService,
    ServiceJob,
    has_health_check,
)
from pytest_neuron.kinds.deployments.compose.service import Service
from pytest_neuron.kinds.deployments.deployed import added_to
from pytest_neuron.kinds.deployments.from_compose import service_arguments
from pytest_neuron.kinds.deployments.recognition import stock_kind_of
from pytest_neuron.kinds.http import HTTPServer
from pytest_neuron.kinds.job import Job
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.kinds.tgi import TGI
from pytest_neuron.kinds.torchserve.kind import TorchServe
from pytest_neuron.kinds.vllm.kind import VLLM
from pytest_neuron.util.ranges import parse_ids

__tracebackhide__ = hide_expected

_STOCK = (VLLM, TGI, TorchServe)
_SIZES = ("cores", "devices")
# Ways to reach the devices that are refused, so a file that has them is read without.
_OTHER_WAYS_TO_DEVICES = {"privileged", "devices", "volumes"}


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"service {name}: {error}") from None


def class_of(placed: Placed, overrides: Mapping[str, Any], must_end: bool) -> type[Spec]:
    """`must_end` is for a service whose end another waits for."""
    kind = overrides.get("kind")
    if kind is Job or (kind is None and must_end):
        return ServiceJob
    if must_end:
        raise InputError("another service waits for its end, so its kind can only be Job")
    if kind is None:
        service = placed.service
        has_entrypoint = service.entrypoint is not None
        stock = stock_kind_of(
            _words_in(service), has_entrypoint, service.image, service.environment
        )
        return stock or PlainService
    if kind is HTTPServer:
        return PlainService
    if not (isinstance(kind, type) and issubclass(kind, _STOCK)):
        raise InputError(f"kind={kind!r:.40} is not VLLM, TGI, TorchServe, HTTPServer or Job")
    return kind


def _words_in(service: Service) -> list[str]:
    return [word for word in (*(service.entrypoint or ()), *(service.command or ())) if word]


def spec_of(placed: Placed, spec_class: type[Spec], overrides: Mapping[str, Any]) -> Spec:
    service = placed.service
    given = {key: value for key, value in overrides.items() if key not in ("kind", "ignore")}
    unknown = given.keys() - (inspect.signature(spec_class).parameters.keys() - {"url"})
    if unknown:
        raise InputError(f"a {spec_class.kind} takes no {min(unknown)!r} in services=")
    given["docker"] = added_to(placed.options, given, "docker")
    is_stock = issubclass(spec_class, _STOCK)
    is_hidden = is_stock and _OTHER_WAYS_TO_DEVICES.intersection(overrides["ignore"])
    if not (_is_sized(given) or _sees_neuron(placed) or service.gpus or is_hidden):
        given["cores"] = 0
    if is_stock:
        _refuse_loopback(placed, given)
    spec = spec_class(**service_arguments(spec_class._reader, service, given))
    if isinstance(spec, PlainService):
        return _with_evidence_of_a_load(spec)
    return spec


def _is_sized(overrides: Mapping[str, Any]) -> bool:
    return any(key in overrides for key in _SIZES)


def _neuron_devices(placed: Placed) -> list[str]:
    nodes = list(placed.service.neuron_devices)
    listed = placed.service.environment.get(HOOK_DEVICES, "").strip()
    if listed and listed.upper() != "ALL":
        nodes += [f"/dev/neuron{number}" for number in parse_ids(listed)]
    return nodes


def _sees_neuron(placed: Placed) -> bool:
    names = (*PINNING_VARIABLES, CORE_COUNT_VARIABLE, HOOK_DEVICES)
    return bool(_neuron_devices(placed)) or any(map(placed.service.environment.get, names))


def _refuse_loopback(placed: Placed, overrides: Mapping[str, Any]) -> None:
    """The stock kinds would change that address, and so hide a fault of the deployment."""
    host = flags.value_of(_words_in(placed.service), "--host", "--hostname")
    if host in ("127.0.0.1", "localhost") and "command" not in overrides:
        raise InputError(f"it listens on {host}, where nothing else can reach it; use 0.0.0.0")


def _with_evidence_of_a_load(spec: PlainService) -> PlainService:
    """That a container runs says nothing of the model on its cores."""
    has_its_own = spec.ready_path is not None or spec.ready_log or has_health_check(spec)
    if spec._is_job or spec._has_no_cores() or has_its_own:
        return spec
    if not spec.port:
        raise InputError(
            "it has cores, and nothing would show that it has loaded; give it a healthcheck, or a "
            "kind, a port or a ready_log in services="
        )
    return dataclasses.replace(spec, ready_path="/health")


def as_entry_to(peers: Iterable[Spec], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides of an entry of no stock kind. It speaks the API of the servers behind it."""
    servers = [peer for peer in peers if isinstance(peer, VLLM | TGI) or getattr(peer, "api", None)]
    defaults: dict[str, Any] = {"is_entry": True}
    keys = {_api_key_of(server) for server in servers}
    if servers:
        defaults["api"] = "openai"
    if len(keys) == 1:
        defaults["api_key"] = keys.pop()
    return defaults | dict(overrides)


def _api_key_of(server: Spec) -> str | None:
    variables = (server.env.get(name) for name in ("VLLM_API_KEY", "SM_ON_API_KEY", "API_KEY"))
    keys = (server.api_key, flags.value_of(server._texts(), "--api-key"), *variables)
    return next((str(key) for key in keys if key and not str(key).startswith("$")), None)


def refuse_shared_cores(
    services: Mapping[str, Placed], overrides: Mapping[str, Mapping[str, Any]]
) -> None:
    """Each gets cores of its own, which would hide that they compete when they are deployed."""
    earlier: list[tuple[str, Placed]] = []
    for name, placed in services.items():
        if _is_sized(overrides[name]) or placed.service.environment.get(CORE_COUNT_VARIABLE):
            continue
        rivals = [*earlier, (name, placed)] if placed.replicas > 1 else earlier
        for other_name, other in rivals:
            device = _contested_by(placed, other)
            if device:
                both = f"the replicas of {name}" if other is placed else f"{other_name} and {name}"
                raise InputError(
                    f"{both} would compete for {device}. If they do share it, give "
                    f"each its part, as in services={{{name!r}: {{'cores': 1}}}}"
                )
        earlier.append((name, placed))


def _contested_by(one: Placed, other: Placed) -> str | None:
    if one.service.gpus and other.service.gpus:
        shared = one.service.gpus.surely_used & other.service.gpus.surely_used
        return f"GPU {min(shared)}" if shared else None
    devices = [set(_neuron_devices(placed)) for placed in (one, other)]
    cores = [_visible_cores(placed) for placed in (one, other)]
    # A core's number depends on the devices that its container sees.
    if all(cores) and (devices[0] != devices[1] or cores[0].isdisjoint(cores[1])):
        return None
    shared = devices[0] & devices[1]
    return f"the cores of {min(shared)}" if shared else None


def _visible_cores(placed: Placed) -> set[int]:
    values = filter(None, map(placed.service.environment.get, PINNING_VARIABLES))
    return {core for value in values for core in parse_ids(value)}
