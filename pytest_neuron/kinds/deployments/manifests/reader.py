"""Reads a workload's pod into a `Container`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_neuron.core.variables import LNC_VARIABLE
from pytest_neuron.errors import InputError
from pytest_neuron.kinds.deployments.manifests import caches
from pytest_neuron.kinds.deployments.manifests.claims import Claims
from pytest_neuron.kinds.deployments.manifests.environment import Environment
from pytest_neuron.kinds.deployments.manifests.lifecycle import read_lifecycle
from pytest_neuron.kinds.deployments.manifests.refusals import Refusals
from pytest_neuron.kinds.deployments.manifests.schema import (
    ContainerSpec,
    PodSpec,
    SecurityContext,
    amount,
)
from pytest_neuron.kinds.deployments.manifests.volumes import Volumes
from pytest_neuron.kinds.deployments.manifests.workloads import (
    GPU_RESOURCE,
    NEURON_RESOURCES,
    Manifest,
    asks_for_gpus,
    asks_for_neuron,
    has_claims,
)
from pytest_neuron.kinds.deployments.origin import Lifecycle

# These place a pod in its cluster, and don't change what the server does.
_INERT_IN_A_POD = {
    *("affinity", "nodeName", "nodeSelector", "schedulerName", "schedulingGates", "tolerations"),
    *("topologySpreadConstraints", "priority", "priorityClassName", "preemptionPolicy", "os"),
    *("restartPolicy", "overhead", "setHostnameAsFQDN", "activeDeadlineSeconds", "readinessGates"),
    *("serviceAccount", "serviceAccountName", "automountServiceAccountToken", "imagePullSecrets"),
    *("hostname", "subdomain", "dnsPolicy", "enableServiceLinks", "shareProcessNamespace"),
}
_INERT_IN_A_CONTAINER = {
    *("imagePullPolicy", "terminationMessagePath", "terminationMessagePolicy", "resizePolicy"),
    *("restartPolicy", "stdin", "stdinOnce", "tty"),
}
_INERT_IN_A_SECURITY_CONTEXT = {"runAsNonRoot", "fsGroupChangePolicy", "seLinuxChangePolicy"}
_USUAL_RESOURCES = {"cpu", "memory", "ephemeral-storage"}


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What the caller supplies or leaves out, so that the file need not."""

    ignore: Collection[str] = ()
    env: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    volume_targets: Collection[str] = ()
    # Whether the caller has no other way than the file's probe to tell that it is ready.
    needs_probe: bool = False
    # Whether the caller gives the size of the lease.
    has_size: bool = False


@dataclass(frozen=True, kw_only=True, repr=False)
class Container:
    """The server's container, with its references resolved."""

    # The file and the workload, for messages.
    where: str
    image: str | None
    # If not empty, it replaces the image's entrypoint.
    command: list[str]
    args: list[str]
    env: Mapping[str, str | None]
    working_dir: str | None
    volumes: Volumes
    ports: list[int]
    # The port and the path that answer once it is ready, if they were asked for.
    probe: tuple[int, str] | None
    # The count of `cores` or of `devices`, or neither.
    neuron: dict[str, int]
    gpus: int
    memory_limit: int | None
    millicpu_limit: int | None
    security: SecurityContext
    host_ipc: bool
    lifecycle: Lifecycle
    left_out: tuple[str, ...]


def read_container(path: str | os.PathLike[str], name: str | None, changes: Changes) -> Container:
    """Reads the server's container of the named workload, or of the only one on Neuron."""
    file = Path(os.path.abspath(os.path.expanduser(path)))
    manifest = Manifest(file, name)
    where = f"{file}, {manifest.workload}"
    try:
        return _read(manifest, changes, where)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _read(manifest: Manifest, changes: Changes, where: str) -> Container:
    refusals = Refusals(changes.ignore)
    pod = refusals.read(manifest.workload.pod, PodSpec, "the pod", _INERT_IN_A_POD)
    fields = _choose_container(pod, refusals)
    spec = refusals.read(fields, ContainerSpec, "the container", _INERT_IN_A_CONTAINER)

    environment = Environment(manifest, changes.env, refusals)
    for variables in spec.env_from:
        environment.add_all(variables)
    for variable in spec.env:
        environment.add(variable)
    command = [environment.expand(word) for word in spec.command]
    args = [environment.expand(word) for word in spec.args]
    env = environment.values

    volumes = Volumes(manifest, pod.volumes, changes.volume_targets, refusals)
    words = [*command, *args, spec.working_dir or ""]
    for mount in spec.volume_mounts:
        volumes.add(mount, caches.is_only_a_cache(mount.mount_path, words, env))
    for target in volumes.caches:
        for name in caches.variables_in(target, env):
            if name not in changes.env:
                del env[name]
                refusals.leave_out(name)

    claims = Claims(manifest, pod.resource_claims, changes.has_size, refusals)
    for use in spec.resources.claims:
        claims.add(use)
    if claims.lnc and LNC_VARIABLE not in changes.env:
        _set_core_size(env, claims.lnc)

    lifecycle = read_lifecycle(pod, spec, refusals)
    limits = spec.resources.limits
    neuron = _neuron(spec, claims, refusals)
    gpus = _gpus(spec, bool(neuron), refusals)
    # NVIDIA's runtime only adds the GPUs, as the lease does.
    if pod.runtime_class_name == "nvidia":
        refusals.leave_out("runtimeClassName")
    elif pod.runtime_class_name:
        refusals.add("`runtimeClassName` in the pod", "runtimeClassName")
    container = Container(
        where=where,
        image=spec.image,
        command=command,
        args=args,
        env=env,
        working_dir=spec.working_dir,
        volumes=volumes,
        ports=[port.container_port for port in spec.ports if port.protocol == "TCP"],
        probe=_probe(lifecycle, refusals) if changes.needs_probe else None,
        neuron=neuron,
        gpus=gpus,
        memory_limit=_limit(limits, "memory", 1),
        millicpu_limit=_limit(limits, "cpu", 1000),
        security=_security(pod, spec, refusals),
        host_ipc=pod.host_ipc,
        lifecycle=lifecycle,
        left_out=tuple(dict.fromkeys(refusals.left_out)),
    )
    refusals.check()
    return container


def _choose_container(pod: PodSpec, refusals: Refusals) -> dict[str, Any]:
    """The one that asks for Neuron cores, or else has a claim, or else asks for GPUs."""
    containers = pod.containers
    if len(containers) > 1:
        for name in sorted(refusals.ignored & {str(one.get("name")) for one in containers}):
            refusals.leave_out(name)
        containers = [one for one in containers if str(one.get("name")) not in refusals.ignored]
    if not containers:
        raise InputError("its pod has no containers")
    likeliest = [*filter(asks_for_neuron, containers), *filter(has_claims, containers)]
    chosen = (likeliest or list(filter(asks_for_gpus, containers)) or containers)[0]
    for one in pod.init_containers:
        refusals.add(f"the init container {one.get('name')}", str(one.get("name")))
    for one in containers:
        if one is not chosen:
            name = str(one.get("name"))
            refusals.add(f"the container {name}, beside {chosen.get('name')}", name)
    return chosen


def _set_core_size(env: dict[str, str | None], lnc: int) -> None:
    if env.setdefault(LNC_VARIABLE, str(lnc)) != str(lnc):
        raise InputError(
            f"its claim's `logicalNeuronCore` is {lnc}, but {LNC_VARIABLE} differs; make them "
            "agree, or pass the variable in env="
        )


def _neuron(spec: ContainerSpec, claims: Claims, refusals: Refusals) -> dict[str, int]:
    counts = {"devices": claims.devices} if claims.devices else {}
    for resource, quantity in (spec.resources.requests | spec.resources.limits).items():
        if resource in (*_USUAL_RESOURCES, GPU_RESOURCE):
            continue
        thousandths = amount(quantity, resource, 1000)
        if not thousandths:
            continue
        if resource.startswith("hugepages-"):
            refusals.leave_out(resource)
        elif resource not in NEURON_RESOURCES:
            refusals.add(f"the resource {resource}", resource)
        elif thousandths % 1000:
            raise InputError(f"{resource} is {quantity}, which is no whole number")
        elif counts:
            refusals.add(f"{resource}, beside another Neuron resource", resource)
        else:
            counts[NEURON_RESOURCES[resource]] = thousandths // 1000
    return counts


def _gpus(spec: ContainerSpec, has_neuron: bool, refusals: Refusals) -> int:
    quantity = (spec.resources.requests | spec.resources.limits).get(GPU_RESOURCE, 0)
    thousandths = amount(quantity, GPU_RESOURCE, 1000)
    if thousandths and (has_neuron or GPU_RESOURCE in refusals.ignored):
        refusals.add(f"{GPU_RESOURCE}, beside a Neuron resource", GPU_RESOURCE)
        return 0
    if thousandths % 1000:
        raise InputError(f"{GPU_RESOURCE} is {quantity}, which is no whole number")
    return thousandths // 1000


def _limit(limits: Mapping[str, Any], name: str, scale: int) -> int | None:
    if name not in limits:
        return None
    return amount(limits[name], f"the limit of {name}", scale) or None


def _security(pod: PodSpec, spec: ContainerSpec, refusals: Refusals) -> SecurityContext:
    fields = pod.security_context | spec.security_context
    where = "the securityContext"
    security = refusals.read(fields, SecurityContext, where, _INERT_IN_A_SECURITY_CONTEXT)
    if security.seccomp_profile.get("type") == "Localhost":
        refusals.add("a `seccompProfile` from the node's files", "seccompProfile")
    if security.run_as_group is not None and security.run_as_user is None:
        refusals.add("`runAsGroup` without `runAsUser`", "runAsGroup")
    return security


def _probe(lifecycle: Lifecycle, refusals: Refusals) -> tuple[int, str] | None:
    """A liveness probe says nothing about the model, so it is not used."""
    probes = {probe.name: probe for probe in lifecycle.probes}
    probe = probes.get("readinessProbe") or probes.get("startupProbe")
    if probe is None:
        return None
    if probe.request is None or probe.request.path is None or probe.request.headers:
        refusals.add(f"the `{probe.name}`, which is no plain `httpGet`: pass ready_path=...")
        return None
    return probe.request.port, probe.request.path
