"""The parts of Kubernetes' objects that a test can honour, with their types."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from typing import Annotated, Any, TypeVar

import msgspec

from pytest_neuron.errors import InputError

Shape = TypeVar("Shape")
Quantity = str | int | float
PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
FileMode = Annotated[int, msgspec.Meta(ge=0, le=0o777)]

_QUANTITY = re.compile(
    r"\+?((?:[0-9]{1,19}\.?[0-9]{0,19}|\.[0-9]{1,19})(?:[eE][-+]?[0-9]{1,2})?)([KMGTPE]i|[mkMGTPE])?"
)
_UNITS: dict[str | None, Decimal] = {
    None: Decimal(1),
    "m": Decimal("0.001"),
    **{unit: Decimal(1000**power) for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": Decimal(1024**power) for power, unit in enumerate("KMGTPE", 1)},
}


class Partial(msgspec.Struct, rename="camel", frozen=True):
    """A part whose other fields are checked elsewhere, or don't matter."""


class Whole(Partial, forbid_unknown_fields=True, frozen=True):
    """A part in which any other field is a mistake."""


class Metadata(Partial, frozen=True):
    """What an object is called."""

    name: str = ""
    generate_name: str = ""
    namespace: str | None = None


class Data(Partial, frozen=True):
    """A ConfigMap or a Secret."""

    data: dict[str, str] = {}
    binary_data: dict[str, str] = {}
    string_data: dict[str, str] = {}


class Reference(Whole, frozen=True):
    """Names a ConfigMap or a Secret."""

    name: str
    optional: bool = False


class KeyReference(Whole, frozen=True):
    """Names one value in a ConfigMap or a Secret."""

    name: str
    key: str
    optional: bool = False


class Variable(Whole, frozen=True):
    """An item of `env`."""

    name: str
    value: str = ""
    value_from: dict[str, Any] = {}


class Variables(Whole, frozen=True):
    """An item of `envFrom`."""

    prefix: str = ""
    config_map_ref: Reference | None = None
    secret_ref: Reference | None = None


class Port(Partial, frozen=True):
    """An item of `ports`."""

    container_port: PortNumber
    name: str | None = None
    protocol: str = "TCP"


class ClaimUse(Whole, frozen=True):
    """An item of a container's `claims`."""

    name: str
    # Empty for all of the claim's requests.
    request: str = ""


class PodClaim(Partial, frozen=True):
    """An item of `resourceClaims`."""

    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class Resources(Whole, frozen=True):
    """What a container asks of its node."""

    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: list[ClaimUse] = []


class Header(Partial, frozen=True):
    """An item of `httpHeaders`."""

    name: str
    value: str = ""


class HttpGet(Partial, frozen=True):
    """The request of a probe."""

    port: PortNumber | str
    path: str = "/"
    scheme: str = "HTTP"
    host: str | None = None
    http_headers: list[Header] = []


class TcpSocket(Partial, frozen=True):
    """The connection of a probe."""

    port: PortNumber | str
    host: str | None = None


class Exec(Partial, frozen=True):
    """The command of a probe or a hook."""

    command: list[str] = []


class Sleep(Partial, frozen=True):
    """The wait of a hook."""

    seconds: Count


class Hook(Partial, frozen=True):
    """What the kubelet does after a start, or before a stop."""

    exec: Exec | None = None
    sleep: Sleep | None = None


class Probe(Partial, frozen=True):
    """How the kubelet tells that a container is up."""

    http_get: HttpGet | None = None
    tcp_socket: TcpSocket | None = None
    exec: Exec | None = None
    initial_delay_seconds: Count = 0
    period_seconds: Count = 0
    timeout_seconds: Count = 0
    failure_threshold: Count = 0


class VolumeMount(Partial, frozen=True):
    """An item of `volumeMounts`."""

    name: str
    mount_path: str
    sub_path: str = ""
    sub_path_expr: str = ""


class KeyToPath(Whole, frozen=True):
    """One file of a ConfigMap's volume."""

    key: str
    path: str
    mode: FileMode | None = None


class ConfigMapVolume(Whole, frozen=True):
    """A volume with a file for each key."""

    name: str
    items: list[KeyToPath] = []
    default_mode: FileMode = 0o644
    optional: bool = False


class EmptyDir(Whole, frozen=True):
    """A volume that starts empty."""

    medium: str = ""
    size_limit: Quantity | None = None


class Capabilities(Whole, frozen=True):
    """The changes to a container's Linux capabilities."""

    add: list[str] = []
    drop: list[str] = []


class SecurityContext(Partial, frozen=True):
    """A pod's, with its container's laid over it."""

    run_as_user: int | None = None
    run_as_group: int | None = None
    fs_group: int | None = None
    supplemental_groups: list[int] = []
    capabilities: Capabilities = Capabilities()
    allow_privilege_escalation: bool = True
    seccomp_profile: dict[str, str] = {}


class ContainerSpec(Partial, frozen=True):
    """An item of `containers`."""

    name: str
    image: str | None = None
    command: list[str] = []
    args: list[str] = []
    working_dir: str | None = None
    env: list[Variable] = []
    env_from: list[Variables] = []
    ports: list[Port] = []
    resources: Resources = Resources()
    volume_mounts: list[VolumeMount] = []
    security_context: dict[str, Any] = {}
    readiness_probe: Probe | None = None
    startup_probe: Probe | None = None
    liveness_probe: Probe | None = None
    # `stopSignal` is text.
    lifecycle: dict[str, Hook | str] = {}


class PodSpec(Partial, frozen=True):
    """A Pod's `spec`, or that of a template."""

    containers: list[dict[str, Any]] = []
    init_containers: list[dict[str, Any]] = []
    volumes: list[dict[str, Any]] = []
    security_context: dict[str, Any] = {}
    resource_claims: list[PodClaim] = []
    runtime_class_name: str = ""
    termination_grace_period_seconds: Count | None = None
    host_ipc: bool = msgspec.field(default=False, name="hostIPC")


class Cel(Partial, frozen=True):
    """An expression over a device's attributes."""

    expression: str


class Selector(Partial, frozen=True):
    """An item of `selectors`."""

    cel: Cel


class DeviceChoice(Partial, frozen=True):
    """Which devices will do, and how many."""

    name: str = ""
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)] = 1
    selectors: list[Selector] = []
    admin_access: bool = False


class DeviceRequest(DeviceChoice, frozen=True):
    """An item of `requests`. Before v1beta2 of the API, it was its own choice."""

    exactly: DeviceChoice | None = None
    first_available: list[DeviceChoice] = []


class DriverConfig(Partial, frozen=True):
    """Settings that only one driver understands."""

    driver: str
    parameters: dict[str, Any]


class DeviceConfig(Partial, frozen=True):
    """An item of `config`."""

    opaque: DriverConfig
    # Empty for all.
    requests: list[str] = []


class DeviceClaim(Partial, frozen=True):
    """A claim's `devices`."""

    requests: list[DeviceRequest] = []
    config: list[DeviceConfig] = []


class ClaimSpec(Partial, frozen=True):
    """A claim's `spec`."""

    devices: DeviceClaim = DeviceClaim()


class ResourceClaim(Partial, frozen=True):
    """A claim, or the `spec` of its template."""

    spec: ClaimSpec


class ResourceClaimTemplate(Partial, frozen=True):
    """Gives each pod a claim of its own."""

    spec: ResourceClaim


class ClassSpec(Partial, frozen=True):
    """A DeviceClass's `spec`."""

    selectors: list[Selector] = []
    config: list[DeviceConfig] = []


class DeviceClass(Partial, frozen=True):
    """A name for some of a cluster's devices."""

    spec: ClassSpec


def convert(value: object, shape: type[Shape], where: str) -> Shape:
    """Checks the types as the API server would. The error quotes no value."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{where} is not as Kubernetes takes it: {error}. "
            "A number takes no quotes. Text that looks like a number or a boolean needs them"
        ) from None


def amount(quantity: Quantity, where: str, scale: int = 1) -> int:
    """A quantity such as `512Mi` or `250m`, times `scale`, rounded up."""
    found = _QUANTITY.fullmatch(str(quantity))
    if not found:
        raise InputError(f"{where}: {quantity!r:.40} is not a quantity such as 2, 500m or 16Gi")
    return math.ceil(Decimal(found[1]) * _UNITS[found[2]] * scale)
