"""How a span of cores is put to a process or a container."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_neuron.core.devices import Devices, Node
from pytest_neuron.core.variables import LNC_VARIABLE
from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.neuron.discovery import FIXED_LNC_FAMILIES

# Above the ephemeral ports and the native vLLM plugin's own, below the frameworks' 62182.
_FIRST_COLLECTIVES_PORT = 61400


def devices_of(
    span: Span, in_container: bool, host_variables: Mapping[str, str] | None = None
) -> Devices:
    """Describe a span. Only a host process gets the `host_variables`."""
    inventory = span.inventory
    variables = {}
    if inventory.family not in FIXED_LNC_FAMILIES:
        variables[LNC_VARIABLE] = str(span.lnc)
    if in_container:
        cores_seen = _ids_in_a_container(span)
    else:
        cores_seen = span.cores
        variables.update(host_variables or {})
        # The frameworks all default to one port, and neighbours would hang on it.
        port = _FIRST_COLLECTIVES_PORT + span.first_slot
        variables["NEURON_RT_ROOT_COMM_ID"] = f"localhost:{port}"
    return Devices(
        family=inventory.family,
        driver_version=inventory.driver_version,
        lnc=span.lnc,
        cores=span.cores,
        cores_seen=cores_seen,
        nodes=_nodes(span),
        are_whole=span.whole_devices,
        variables=variables,
    )


def _ids_in_a_container(span: Span) -> tuple[int, ...]:
    """There the span's devices are renamed from /dev/neuron0, and ids follow the names."""
    first = span.first_slot % span.inventory.physical_per_device // span.lnc
    return tuple(range(first, first + len(span.cores)))


def _nodes(span: Span) -> tuple[Node, ...]:
    nodes = []
    for position, device in enumerate(span.devices):
        # This process may itself see renamed nodes, so the host's name comes from the minor number.
        on_the_host = device.node.with_name(f"neuron{device.minor}")
        nodes.append(Node(device.index, device.node, str(on_the_host), f"/dev/neuron{position}"))
    return tuple(nodes)
