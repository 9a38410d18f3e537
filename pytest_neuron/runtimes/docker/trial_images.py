"""Reads images' files, and builds and removes a bisect's trial images, with no network."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
import tarfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import docker

from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.docker.connection import FAILURES, DockerConnection, doing, reason
from pytest_neuron.util.procs import start_of

_REPOSITORY = "pytest-neuron-bisect"
# Only these names mark what is ours. A label would pass to any image that is built on a trial's.
_OURS = re.compile(rf"(?:localhost)?/?{_REPOSITORY}[:-]([0-9a-f]{{8}})-(\d+)-(\d+)-(\d+)-\d+")
# The parts of a config that decide how an image runs, each with its empty value.
_SETTINGS: dict[str, Any] = {
    "Env": [],
    "Entrypoint": [],
    "Cmd": [],
    "User": "",
    "WorkingDir": "",
    "ExposedPorts": {},
    "Volumes": {},
    "StopSignal": "",
}
# One request may move gigabytes.
_TIMEOUT = 3600
_LONGER_THAN_ANY_TRIAL = 24 * 3600
_LIST = ".pytest-neuron-bisect.json"
_IN_PYTHON = 'for python in python python3; do "$python" -IBS -c "$0" && exit; done; exit 1'
_DELETE = f"""
import json, os
files, folders = json.load(open("/{_LIST}"))
for path in files + ["/{_LIST}"]:
    os.unlink(path)
for path in folders:
    if not os.listdir(path):
        os.rmdir(path)
"""


class TrialImages:
    """This process's trial images. Each one's name says whose it is."""

    def __init__(self) -> None:
        self._engine = DockerConnection()
        self._api = self._engine.client.api
        self._api.timeout = _TIMEOUT
        self._owner = f"{_boot()}-{_namespace()}-{os.getpid()}-{start_of(os.getpid())}"
        self._numbers = itertools.count(1)

    def close(self) -> None:
        self._engine.close()

    def id_of(self, image: str) -> str | None:
        with doing(f"look up the image {image}"):
            try:
                return self._engine.client.images.get(image).id
            except docker.errors.NotFound:
                return None

    def config_of(self, image: str) -> dict[str, Any]:
        with doing(f"look up the image {image}"):
            config = self._engine.client.images.get(image).attrs["Config"] or {}
        return {key: config.get(key) or empty for key, empty in _SETTINGS.items()}

    @contextlib.contextmanager
    def files_of(self, image: str) -> Iterator[IO[bytes]]:
        """Streams an image's root folder as an archive. Nothing in the image is run."""
        with doing(f"read the files of {image}"), self._container(image) as container:
            yield io.BufferedReader(_Chunks(self._api.export(container)))

    @contextlib.contextmanager
    def built(
        self,
        base: str,
        delete: list[str],
        prune: list[str],
        archive: Iterable[bytes],
        config: Mapping[str, Any],
    ) -> Iterator[str]:
        """Adds one layer to `base`, and gives the new image's name.

        The layer deletes some files, then the folders in `prune` that are empty, and then unpacks
        `archive`.
        """
        tag = f"{self._owner}-{next(self._numbers)}"
        before = self.config_of(base)
        # A commit keeps each variable that it is not told of. A name alone unsets one, or on
        # podman empties it.
        dropped = _names(before["Env"]) - _names(config["Env"])
        config = {**config, "Env": [*config["Env"], *sorted(dropped)]}
        # It would keep the container's user too, so that is left empty where it can be.
        user = "0" if before["User"] else None
        try:
            with doing("build a trial image"), self._container(base, user) as container:
                if delete or prune:
                    self._delete(container, json.dumps([delete, prune]).encode())
                # An empty chunk would end the request.
                self._api.put_archive(container, "/", filter(None, archive))
                self._api.commit(container, _REPOSITORY, tag, conf=config)
            yield f"{_REPOSITORY}:{tag}"
        finally:
            # `remove_leftovers` tries again, and says what stays.
            with contextlib.suppress(*FAILURES):
                self._remove_image(f"{_REPOSITORY}:{tag}")

    @contextlib.contextmanager
    def _container(self, image: str, user: str | None = None) -> Iterator[str]:
        name = f"{_REPOSITORY}-{self._owner}-{next(self._numbers)}"
        host_config = self._api.create_host_config(
            network_mode="none", log_config=docker.types.LogConfig(type="json-file")
        )
        try:
            self._api.create_container(
                image,
                name=name,
                # As the entrypoint, since a commit can empty that, and can't empty the command.
                entrypoint=["sh", "-c", _IN_PYTHON, _DELETE],
                user=user,
                host_config=host_config,
                # The client's own proxy variables would end up in the image.
                use_config_proxy=False,
            )
            yield name
        finally:
            with contextlib.suppress(*FAILURES):
                self._api.remove_container(name, force=True, v=True)

    def _delete(self, container: str, paths: bytes) -> None:
        """The engine can't delete a container's files, so the image's own Python does."""
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            header = tarfile.TarInfo(_LIST)
            header.size = len(paths)
            archive.addfile(header, io.BytesIO(paths))
        self._api.put_archive(container, "/", data.getvalue())
        self._api.start(container)
        if self._api.wait(container, timeout=_TIMEOUT)["StatusCode"]:
            said = self._api.logs(container).decode(errors="replace").strip()[-300:]
            raise EngineError(f"no Python in the good image could delete files for a trial: {said}")

    def _remove_image(self, name: str) -> None:
        # Pruning would take the good image too, if that has no tag.
        self._api.remove_image(name, noprune=True)

    def remove_leftovers(self) -> list[str]:
        """Removes what this process and ended bisects have left. Says what had to stay."""
        problems = []
        with doing("list trial images"):
            containers = self._api.containers(all=True, filters={"name": _REPOSITORY})
            images = self._api.images(_REPOSITORY)
        names = [(name, one) for one in containers for name in one["Names"]]
        names += [(name, one) for one in images for name in one["RepoTags"] or ()]
        for name, details in names:
            if not self._is_left_over(name, details["Created"]):
                continue
            try:
                if ":" in name:
                    self._remove_image(name)
                else:
                    self._api.remove_container(details["Id"], force=True, v=True)
            except docker.errors.NotFound:
                continue
            except FAILURES as error:
                problems.append(f"{name} stays until the next bisect: {reason(error)}")
        return problems

    def _is_left_over(self, name: str, created: float) -> bool:
        found = _OURS.fullmatch(name)
        if not found:
            return False
        boot, namespace, pid, start = found.groups()
        if (boot, namespace) != (_boot(), _namespace()):
            # Its process can't be seen from here, as when that runs in another container.
            return time.time() - created > _LONGER_THAN_ANY_TRIAL
        return int(pid) == os.getpid() or start_of(int(pid)) != int(start)


class _Chunks(io.RawIOBase):
    """Reads from the SDK's chunks as from a file."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def _names(variables: Iterable[str]) -> set[str]:
    return {pair.partition("=")[0] for pair in variables}


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def _namespace() -> str:
    return str(os.stat("/proc/self/ns/pid").st_ino)
