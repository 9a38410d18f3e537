"""A group as pods: their names, their shared folders, and their start."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pytest_neuron.core.commons import MemberSetup
from pytest_neuron.core.log import Log
from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.core.runtime import Exit, Pending
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.kubernetes import gate
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.folders import SharedFolder
from pytest_neuron.runtimes.kubernetes.gathering import CalledOff, Gathering, MemberFailed
from pytest_neuron.runtimes.kubernetes.launch import PodLaunch
from pytest_neuron.runtimes.kubernetes.workload import Pod

_SHARED = "/tmp/pytest-neuron-shared"


@dataclass
class _Member:
    name: str
    launch: PodLaunch
    setup: MemberSetup
    address: str = ""
    # None until it has been started.
    pod: Pod | None = None
    has_ended: bool = False

    def names_known_to(self, other: _Member) -> list[str]:
        names = []
        for network, aliases in self.setup.networks.items():
            if network in other.setup.networks:
                names += [self.name, *aliases]
        return list(dict.fromkeys(names))


class PodCommons:
    """`Commons` whose members know each other's names from their /etc/hosts.

    That needs no Service, no DNS and no further right, and it takes any name.
    """

    def __init__(self, cluster: Cluster, groups: dict[str, PodCommons]) -> None:
        """It enters itself in `groups`, under the tag of each member."""
        self._cluster = cluster
        self._groups = groups
        # By the tags of their launches.
        self._members: dict[str, _Member] = {}
        self._folder: SharedFolder | None = None
        self._gathering: Gathering | None = None
        self._thread = threading.Thread(target=self._gather, daemon=True)
        self._has_gathered = False
        self._failures: dict[str, Failure] = {}
        self._writing_hosts = threading.Lock()

    # Before the start.

    def admit(self, launch: PodLaunch, name: str, setup: MemberSetup) -> str:
        self._members[launch.tag] = _Member(name, launch, setup)
        self._groups[launch.tag] = self
        for path, text in setup.files.items():
            launch.place_file(path, text)
        for volume in [one for one in launch.named_volumes if one.source in setup.volumes]:
            launch.named_volumes.remove(volume)
            folder = self._folder_for(f"the volume {volume.source}")
            launch.share(folder, f"own-{volume.source}", volume.target, volume.read_only)
        launch.refuse_named_volumes()
        return name

    def shared_folder(self) -> str:
        folder = self._folder_for("{shared}")
        for member in self._members.values():
            member.launch.share(folder, "shared", _SHARED, read_only=False)
        return _SHARED

    def _folder_for(self, use: str) -> SharedFolder:
        self._folder = self._folder or SharedFolder(self._cluster, use)
        return self._folder

    def place(self, launch: PodLaunch) -> Pending | None:
        """Say why the members don't all wait at their gates. The first call makes their pods."""
        if self._gathering is None:
            launches = [member.launch for member in self._members.values()]
            self._gathering = Gathering(self._cluster, launches, self._folder)
            self._thread.start()
        if launch.tag in self._failures:
            raise self._failures[launch.tag]
        return None if self._has_gathered else self._gathering.pending

    def _gather(self) -> None:
        assert self._gathering
        try:
            addresses = self._gathering.run()
        except CalledOff:
            return
        except MemberFailed as failed:
            self._failures[failed.tag] = failed.failure
        except Exception as error:  # or the start would wait for ever
            unexpected = Failure(f"could not be placed: {error!r}", Reason.UNEXPECTED)
            unexpected.__cause__ = error
            self._failures[next(iter(self._members))] = unexpected
        else:
            for tag, member in self._members.items():
                member.address = addresses[tag]
            self._has_gathered = True

    # While it runs.

    def start(self, launch: PodLaunch, log: Log, on_end: Callable[[Exit], None]) -> Pod:
        """Let a member through its gate."""
        assert self._gathering
        member = self._members[launch.tag]
        name = self._gathering.pods[launch.tag]

        def end(exit: Exit) -> None:
            on_end(exit)
            self._forget(member)

        def open_gate() -> None:
            gate.open_gate(self._cluster, name, self._hosts_of(member))

        member.pod = Pod(self._cluster, name, launch, log, end, open_gate)
        return member.pod

    def _hosts_of(self, reader: _Member) -> str:
        assert self._gathering
        entries = []
        for tag, member in self._members.items():
            names = member.names_known_to(reader)
            if names:
                # Some servers give their peers their own host name.
                hostname = member.launch.engine_options.get("hostname")
                names.append(hostname or self._gathering.pods[tag])
                entries.append((member.address, names, not member.has_ended))
        return gate.hosts_text(entries)

    def _forget(self, ended: _Member) -> None:
        """Take its names away, since its address may now be given to a stranger's pod."""
        with self._writing_hosts, ThreadPoolExecutor(8) as pool:
            ended.has_ended = True
            for member in self._members.values():
                pod = member.pod
                if pod and pod.state.is_running and not pod.is_stopping:
                    pool.submit(gate.rewrite_hosts, self._cluster, pod.name, self._hosts_of(member))

    # Its end.

    def withdraw(self, tag: str) -> str | None:
        """Remove the pod of a member that was never started, and say what is left."""
        gathering = self._gathering
        if gathering is None or self._members[tag].pod:
            return None
        gathering.call_off()
        self._thread.join()
        # Without this one, the others will never all have their places.
        pods = [gathering.pods[tag]] if self._has_gathered else list(gathering.pods.values())
        try:
            return self._cluster.remove_or_raise(pods, self._cluster.settings.release_timeout)
        except ClusterError as error:
            self._cluster.doubts[tag] = f"whether the pod has gone: {error}"
            return None

    def close(self) -> None:
        # Nothing sweeps a member that was stopped before it had asked for its place.
        leftovers = [self.withdraw(tag) for tag in self._members]
        if self._folder:
            self._folder.remove()
        for leftover in filter(None, leftovers):
            raise EngineError(leftover)
