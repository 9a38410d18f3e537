"""Reads the Neuron devices that a container claims under DRA, and their logical core size."""

from __future__ import annotations

import re

from pytest_neuron.errors import InputError
from pytest_neuron.kinds.deployments.manifests.refusals import Refusals
from pytest_neuron.kinds.deployments.manifests.schema import (
    ClaimUse,
    ClassSpec,
    DeviceChoice,
    DeviceClaim,
    DeviceClass,
    DeviceConfig,
    DeviceRequest,
    DriverConfig,
    PodClaim,
    ResourceClaim,
    ResourceClaimTemplate,
    Selector,
    convert,
)
from pytest_neuron.kinds.deployments.manifests.workloads import Manifest

# The name of AWS's driver, and of the DeviceClass that comes with it.
_DRIVER = "neuron.aws.com"
_NAMES_THE_DRIVER = re.compile(rf"""device\.driver\s*==\s*["']{re.escape(_DRIVER)}["']""")
_SELECTS_AN_ULTRASERVER = re.compile(r"""==\s*["']neuron_node["']""")


class Claims:
    """What a container's claims add up to."""

    def __init__(
        self, manifest: Manifest, of_the_pod: list[PodClaim], has_size: bool, refusals: Refusals
    ) -> None:
        """`has_size` says that the caller gives the size of the lease."""
        self.devices = 0
        self.lnc: int | None = None
        self._manifest = manifest
        self._of_the_pod = {claim.name: claim for claim in of_the_pod}
        self._has_size = has_size
        self._refusals = refusals
        # Two uses of one request get the same devices.
        self._counted: set[tuple[str, str]] = set()

    def add(self, use: ClaimUse) -> None:
        devices = self._devices_of(use.name)
        if devices is None:
            return
        requests = [one for one in devices.requests if use.request in ("", one.name)]
        if use.request and not requests:
            raise InputError(f"the claim {use.name} has no request {use.request}")
        for request in requests:
            if (use.name, request.name) not in self._counted:
                self._counted.add((use.name, request.name))
                self._add_request(request, devices.config)

    def _devices_of(self, name: str) -> DeviceClaim | None:
        """None if the file doesn't have the claim."""
        if name not in self._of_the_pod:
            raise InputError(f"its container uses the claim {name}, which `resourceClaims` lacks")
        template = self._of_the_pod[name].resource_claim_template_name
        claim = self._of_the_pod[name].resource_claim_name
        if bool(template) == bool(claim):
            raise InputError(
                f"the claim {name} needs either `resourceClaimName` or `resourceClaimTemplateName`"
            )
        kind = "ResourceClaimTemplate" if template else "ResourceClaim"
        found = self._manifest.find(kind, template or claim)
        if found is None:
            line = f"{kind} {template or claim}, which is not in the file: add it to the file, or "
            self._refusals.add(line + "ignore it and pass cores= or devices=", "claims")
            return None
        if template:
            return convert(found.fields, ResourceClaimTemplate, str(found)).spec.spec.devices
        return convert(found.fields, ResourceClaim, str(found)).spec.devices

    def _add_request(self, request: DeviceRequest, configs: list[DeviceConfig]) -> None:
        # A cluster with room gives the first of several.
        choice = request.exactly or next(iter(request.first_available), request)
        where = f"the request {request.name}"
        device_class = self._neuron_class(choice.device_class_name)
        if device_class is None:
            line = f"{where}, for devices of the class {choice.device_class_name}"
            self._refusals.add(line, "claims")
            return
        if choice.admin_access:
            self._refusals.add(f"`adminAccess` in {where}", "claims")
        if choice.selectors:
            self._refusals.leave_out("selectors")
        self._count(choice, where)
        names = {request.name, f"{request.name}/{choice.name}"}
        # The claim's own come last, and so count.
        configs = [*device_class.config, *configs]
        self._configure([one.opaque for one in configs if names & set(one.requests or names)])

    def _neuron_class(self, name: str) -> ClassSpec | None:
        """None for a class of other devices, or one that the file doesn't explain."""
        found = self._manifest.find("DeviceClass", name)
        spec = convert(found.fields, DeviceClass, str(found)).spec if found else ClassSpec()
        return spec if name == _DRIVER or _selects(spec.selectors, _NAMES_THE_DRIVER) else None

    def _count(self, choice: DeviceChoice, where: str) -> None:
        if choice.allocation_mode not in ("ExactCount", "All"):
            raise InputError(f"the `allocationMode` of {where} is neither ExactCount nor All")
        if choice.allocation_mode == "All" or _selects(choice.selectors, _SELECTS_AN_ULTRASERVER):
            if not self._has_size:
                self._refusals.add(f"{where}, for all of a node's devices: pass devices=...")
            return
        self.devices += choice.count

    def _configure(self, configs: list[DriverConfig]) -> None:
        lnc = None
        for parameters in (config.parameters for config in configs if config.driver == _DRIVER):
            kind = str(parameters.get("kind"))
            if kind != "NeuronConfig":
                self._refusals.add(f"the claim's {kind}", "claims")
                continue
            for key in sorted(parameters.keys() - {"apiVersion", "kind", "logicalNeuronCore"}):
                self._refusals.add(f"`{key}` in the claim's NeuronConfig", "claims")
            lnc = parameters.get("logicalNeuronCore", lnc)
        if lnc is None:
            return
        if type(lnc) is not int or lnc not in (1, 2):
            raise InputError("`logicalNeuronCore` must be the number 1 or 2")
        if self.lnc not in (None, lnc):
            raise InputError("its claims differ in `logicalNeuronCore`, and a server has one size")
        self.lnc = lnc


def _selects(selectors: list[Selector], pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(selector.cel.expression) for selector in selectors)
