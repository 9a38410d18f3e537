"""Runs servers in containers."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import docker

from pytest_neuron.core.commons import MemberSetup
from pytest_neuron.core.devices import Devices
from pytest_neuron.core.launch import Image
from pytest_neuron.core.log import Log
from pytest_neuron.core.runtime import Endpoint, Exit, Runtime, Target, Workload
from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.runtimes.docker import images, ownership
from pytest_neuron.runtimes.docker.connection import DockerConnection, doing
from pytest_neuron.runtimes.docker.device_check import check_devices
from pytest_neuron.runtimes.docker.launch import DockerLaunch
from pytest_neuron.runtimes.docker.options import labels
from pytest_neuron.runtimes.docker.sharing import SharedFolders
from pytest_neuron.runtimes.docker.sweep import sweep_now
from pytest_neuron.runtimes.docker.workload import Container, close_output
from pytest_neuron.util.tags import TAG_LABEL


class DockerRuntime(Runtime[DockerLaunch]):
    """Starts containers on this host's Docker engine."""

    def __init__(self, cache_dir: Path) -> None:
        self.engine = DockerConnection()
        self._package_lists = images.PackageLists(cache_dir / "images")
        self._cache_dir = cache_dir
        self._shared_folders = SharedFolders(self.engine, cache_dir)
        # A pull is slow to fail, and would fail again.
        self._failed_pulls: dict[str, images.PullFailed] = {}

    @property
    def address(self) -> str:
        return self.engine.address

    def image(self, name: str | None, timeout: float, progress: Callable[[str], None]) -> Image:
        if not name:
            raise InputError(
                "this spec has no default image: give it image=..., or use --neuron-runtime=process"
            )
        if name not in self._failed_pulls:
            try:
                return images.find_or_pull(self.engine, name, timeout, progress)
            except images.PullFailed as error:
                self._failed_pulls[name] = error
        raise self._failed_pulls[name].as_engine_error()

    def prepare(self, tag: str, image: Image | None, devices: Devices) -> DockerLaunch:
        assert image
        return DockerLaunch(
            tag, image, devices, self.engine, self._package_lists, self._shared_folders
        )

    def start(self, launch: DockerLaunch, log: Log, on_end: Callable[[Exit], None]) -> Workload:
        blueprint = launch.blueprint()
        launch.check_volumes()
        check_devices(self.engine, launch.programs, launch.tag, launch.devices, blueprint.options)
        launch.note_volumes()
        if launch.written_folders:
            ownership.note_last_writer(self._cache_dir, launch.programs)
        with doing("create the container"):
            try:
                container = self.engine.client.containers.create(**blueprint.options)
            except TypeError as error:
                raise InputError(f"the spec's docker options are refused: {error}") from None
        with doing("start the container"):
            for network, names in launch.networks.items():
                if network != blueprint.options["network"]:
                    self.engine.client.api.connect_container_to_network(
                        str(container.id), network, aliases=names
                    )
            if launch.files or blueprint.copies or _empty_volumes(launch):
                _copy_in(container, launch, blueprint.copies)
            # Attached before the start, no line is missed, whatever the engine's log driver.
            output = container.attach(stream=True)
            try:
                container.start()
                container.reload()
            except BaseException:
                close_output(output)
                raise
        return Container(self.engine, container.attrs, output, launch, log, on_end)

    def route(self, launch: DockerLaunch, target: Target) -> Endpoint:
        """The launch shares the server's network, which needs no bridge and opens no port."""
        if target.tag:
            launch.share_network(f"container:{self._container_of(target.tag)}")
            return Endpoint("127.0.0.1", target.port)
        if target.endpoint.is_loopback:
            if launch.ports:
                raise InputError(
                    f"to reach {target.endpoint.url}, a job shares pytest's network, where its own "
                    "ports would open on every address; leave out {port} and ports="
                )
            own = self.engine.own_container
            launch.share_network(f"container:{own['Id']}" if own else "host")
        return target.endpoint

    def _container_of(self, tag: str) -> str:
        """By its label, since a kept server's container is another process's."""
        with doing("find the server's container"):
            running = self.engine.quick.containers(filters={"label": f"{TAG_LABEL}={tag}"})
        if not running:
            raise EngineError("the server's container no longer runs", "See the server's log.")
        return str(running[0]["Id"])

    def commons(self, tag: str) -> DockerCommons:
        return DockerCommons(self.engine, tag)

    def sweep(self, tag: str, grace: float) -> str | None:
        return sweep_now(tag, self.address, grace)

    def close(self) -> None:
        self.engine.close()


def _empty_volumes(launch: DockerLaunch) -> list[str]:
    targets = [volume.target for volume in launch.volumes if not volume.source]
    if launch.shared_folder:
        targets.append(launch.shared_folder)
    return targets


def _copy_in(container: Any, launch: DockerLaunch, copies: dict[str, Path]) -> None:
    with tempfile.TemporaryFile() as spool:
        with tarfile.open(fileobj=spool, mode="w", dereference=True) as archive:
            # The image's user may not be root.
            for path in (launch.workspace, *_empty_volumes(launch)):
                folder = tarfile.TarInfo(path.lstrip("/"))
                folder.type = tarfile.DIRTYPE
                folder.mode = 0o1777
                archive.addfile(folder)
            files = {f"{launch.workspace}/{name}": text for name, text in launch.files.items()}
            for path, text in (files | launch.placed_files).items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size = len(text.encode())
                archive.addfile(entry, io.BytesIO(text.encode()))
            for target, source in copies.items():
                archive.add(source, target)
        spool.seek(0)
        container.put_archive("/", spool)


class DockerCommons:
    """`Commons` in which each member has an address of its own, under its name."""

    def __init__(self, engine: DockerConnection, tag: str) -> None:
        self._api = engine.client.api
        self._tag = tag
        self._networks: set[str] = set()
        self._volumes: set[str] = set()

    def admit(self, launch: DockerLaunch, name: str, setup: MemberSetup) -> str:
        for network, aliases in setup.networks.items():
            launch.networks[self._network(network)] = [name, *aliases]
        for position, mount in enumerate(launch.volumes):
            if mount.source in setup.volumes:
                ours = self._volume(f"own-{mount.source}")
                launch.volumes[position] = dataclasses.replace(mount, source=ours)
        launch.share(self._volume("shared"), self.shared_folder())
        launch.placed_files |= setup.files
        return name

    def shared_folder(self) -> str:
        return "/tmp/pytest-neuron-shared"

    def _network(self, name: str) -> str:
        name = f"pytest-neuron-{self._tag}-{name}"
        if name not in self._networks:
            self._networks.add(name)
            with doing("create a network for the group"):
                self._api.create_network(name, "bridge", labels=labels(self._tag))
        return name

    def _volume(self, name: str) -> str:
        name = f"pytest-neuron-{self._tag}-{name}"
        if name not in self._volumes:
            self._volumes.add(name)
            with doing("create a volume for the group"):
                self._api.create_volume(name, labels=labels(self._tag))
        return name

    def close(self) -> None:
        with doing("remove the group's networks and volumes"):
            for name in self._networks:
                with contextlib.suppress(docker.errors.NotFound):
                    self._api.remove_network(name)
            for name in self._volumes:
                with contextlib.suppress(docker.errors.NotFound):
                    self._api.remove_volume(name)
