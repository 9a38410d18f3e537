"""Puts a group's members in touch with each other, before any of them starts."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_neuron.core.commons import Commons
from pytest_neuron.kinds import placeholders, references
from pytest_neuron.kinds.group import Group
from pytest_neuron.serving.status import ServerContext


def wire(group: Group, members: Mapping[str, ServerContext], commons: Commons) -> None:
    """Give each member its address, and fill in what the members say of each other."""
    roles = group._roles()
    addresses = {}
    for name, context in members.items():
        host = commons.admit(context.launch, name, roles[name].setup)
        addresses[name] = references.Address(host, context.kind.port, context.launch.named_ports)
    if not group.has_references:
        return
    values = references.values_of(addresses)
    if any(placeholders.mentions(one.launch, references.SHARED) for one in members.values()):
        values[references.SHARED] = commons.shared_folder()
    for context in members.values():
        placeholders.fill_in(context.launch, values)
