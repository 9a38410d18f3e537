"""The launch of a container, which has a file system and a network of its own."""

from __future__ import annotations

from pathlib import Path

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.launch import Image, Mount
from pytest_neuron.runtimes.docker import gpus, options, ownership
from pytest_neuron.runtimes.docker.brief import Programs
from pytest_neuron.runtimes.docker.connection import DockerConnection
from pytest_neuron.runtimes.docker.images import PackageLists
from pytest_neuron.runtimes.docker.sharing import SharedFolders
from pytest_neuron.runtimes.launches import ContainerLaunch

_WORKSPACE = "/tmp/pytest-neuron"


class DockerLaunch(ContainerLaunch):
    """An image, a command, and what is mounted and published for it."""

    image: Image

    def __init__(
        self,
        tag: str,
        image: Image,
        devices: Devices,
        engine: DockerConnection,
        package_lists: PackageLists,
        shared_folders: SharedFolders,
    ) -> None:
        super().__init__(tag, image, devices, _WORKSPACE)
        self._engine = engine
        self._package_lists = package_lists
        self._shared_folders = shared_folders
        self._users_volumes: list[ownership.UsersVolume] = []
        # Those that the plugin adds to the spec's volumes.
        self._mounts: list[Mount] = []
        self._network_mode: str | None = None
        # These three are for a member of a group.
        self.shared_folder: str | None = None
        # Its host names on each network.
        self.networks: dict[str, list[str]] = {}
        # Written before the start, by their paths. No script repeats them: they may be secrets.
        self.placed_files: dict[str, str] = {}

    @property
    def software_id(self) -> str:
        return self.image.id

    def _list_packages(self) -> dict[str, str]:
        return self._package_lists.of(self._engine, self)

    def _add_named_volume(self, name: str, target: str, read_only: bool) -> None:
        self.volumes.append(Mount(name, target, read_only))

    def mount(self, source: Path, target: str, read_only: bool = True) -> str:
        self._mounts.append(Mount(str(source), target, read_only))
        return target

    def share(self, volume: str, folder: str) -> None:
        """Mount the volume that all of a group's members have."""
        self.shared_folder = folder
        self._mounts.append(Mount(volume, folder, read_only=False))

    def share_network(self, mode: str) -> None:
        """Use another container's network, or the host's. No port can be published from those."""
        self._network_mode = mode
        self.ports.clear()

    def check(self) -> None:
        gpus.refuse_other_requests(self.devices, self.engine_options)

    def blueprint(self) -> options.Blueprint:
        self.env |= gpus.variables_for(self.devices)
        blueprint = options.blueprint_of(self, [*self.volumes, *self._mounts], self._engine)
        if self.written_folders:
            label = ownership.reclaim_label(self.programs, self.written_folders)
            blueprint.options["labels"] |= label
        # A container is created on one network, which may have to be pytest's. The rest follow.
        if self.networks and not self._engine.own_network:
            network, names = next(iter(self.networks.items()))
            endpoint = self._engine.quick.create_endpoint_config(aliases=names)
            blueprint.options["network"] = network
            blueprint.options["networking_config"] = {network: endpoint}
        if self._network_mode:
            blueprint.options.pop("network", None)
            blueprint.options["network_mode"] = self._network_mode
        return blueprint

    def as_script(self) -> str:
        return options.as_script(self, self.blueprint())

    def as_portable_script(self) -> str:
        mounts = [mount for mount in self._mounts if not self.is_in_a_cache(mount.target)]
        script = options.as_portable_script(self, [*self.volumes, *mounts], self._engine)
        if self.networks or self._network_mode:
            return f"# It ran on a network with others, which this does not start.\n{script}"
        return script

    def can_share(self, folder: Path) -> bool:
        return self._shared_folders.has(folder, self.software_id, self.tag)

    def check_volumes(self) -> None:
        for volume in self.volumes:
            if volume.source.startswith("/"):
                self._shared_folders.require(Path(volume.source), self.software_id, self.tag)

    @property
    def programs(self) -> Programs:
        return Programs.of(self._engine, self)

    @property
    def written_folders(self) -> list[str]:
        """The plugin's own folders that the container may write to."""
        return _writable(self._mounts)

    def note_volumes(self) -> None:
        """Look at them before the start, to tell later which files are the container's."""
        self._users_volumes = [
            ownership.UsersVolume(Path(source))
            for source in _writable(self.volumes)
            if self._engine.host_path(source)
        ]

    def reclaim(self, folder: Path) -> None:
        ownership.reclaim(self._engine, self.programs, self.tag, folder)

    def discard(self) -> None:
        """Give the user what the container made as root in the spec's volumes."""
        for volume in self._users_volumes:
            volume.reclaim(self._engine, self.programs, self.tag)


def _writable(mounts: list[Mount]) -> list[str]:
    """The host's paths among their sources."""
    return [one.source for one in mounts if one.source.startswith("/") and not one.read_only]
