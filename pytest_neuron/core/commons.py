"""The interface of what a group's members have in common."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from pytest_neuron.util.frozen import FrozenMap


class MemberSetup(NamedTuple):
    """What one member has of the commons. Only containers are given more than the default."""

    # Each network that it joins, with the names that it has there beside its own.
    networks: FrozenMap[tuple[str, ...]] = FrozenMap({"default": ()})
    # The named volumes that are the group's own. They start empty, and go with it.
    volumes: tuple[str, ...] = ()
    # By their paths, the files that are written for it. They may be secrets, so none is shown.
    files: FrozenMap[str] = FrozenMap({})


class Commons(Protocol):
    """A way for some workloads to reach each other, and a folder that only they see."""

    def admit(self, launch: Any, name: str, setup: MemberSetup) -> str:
        """Add a launch of the same runtime. Returns the host at which the others reach it."""

    def shared_folder(self) -> str:
        """That folder, as those who were admitted see it. May raise `InputError`."""

    def close(self) -> None:
        """Once its workloads are gone. Raises `EngineError` if something is left."""
