"""A launch: all that a runtime needs to start one server. A kind fills it in."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from string import Template
from typing import Any, ClassVar

from pytest_neuron.core.devices import Devices, Environment
from pytest_neuron.core.variables import CORES_VARIABLE
from pytest_neuron.errors import InputError

# Before the source of a volume that the engine keeps.
NAMED_VOLUME = "volume:"
# Before the name of a volume that is empty at each start, and goes with its server.
EMPTY_VOLUME = "empty:"


@dataclass(frozen=True)
class Mount:
    """A folder or file of the host that a server sees at `target`."""

    source: str  # a path, the name of an engine's volume, or "" for an empty one
    target: str
    read_only: bool


@dataclass(frozen=True)
class Image:
    """A container image, as far as it is known. Ask its `Launch` for variables and the folder."""

    name: str
    id: str
    env: Mapping[str, str] = field(default_factory=dict)
    exposed_ports: tuple[int, ...] = ()
    workdir: str = "/"
    has_entrypoint: bool = False


class Launch(ABC):
    """What one server is started with. Each runtime has its own subclass.

    Of the runtime, a kind may ask only for `image`.
    """

    # The address that a server must listen on to be reached.
    listen_on: ClassVar[str]
    # Whether its servers can use this host's compile and model caches.
    shares_caches: ClassVar[bool] = True
    # False where another process starts the server and sets it up, so nothing is done twice.
    starts_its_server: ClassVar[bool] = True

    def __init__(self, tag: str, image: Image | None, devices: Devices, workspace: str) -> None:
        self.tag = tag
        # None where the host's own programs run.
        self.image = image
        # A stand-in plays an image too, so this can be set without one.
        self.image_name = image.name if image else None
        self.has_stand_ins = False
        self.devices = devices
        # A private directory, as the server sees it.
        self.workspace = workspace
        # Set for a server that is already running there. Then nothing is started.
        self.url: str | None = None
        # What a failure should show of the place where a server elsewhere runs.
        self.facts: dict[str, str] = {}
        # For such a server, the image in which its spec would have been started here.
        self.image_if_started: str | None = None
        self.load_timeout = 0.0
        self.command: list[str] = []
        self.keep_entrypoint = False
        self.env: Environment = {}
        self.workdir: str | None = None
        # The spec's own volumes.
        self.volumes: list[Mount] = []
        # Written into the workspace before the start.
        self.files: dict[str, str] = {}
        self.ports: list[int] = []
        # For a port that was chosen in place of the server's own, that one.
        self.stands_for: dict[int, int] = {}
        # The spec's further ports, which are among `ports` too.
        self.named_ports: dict[str, int] = {}
        # The host's folder for what a job makes.
        self.output: Path | None = None
        self.engine_options: dict[str, Any] = {}
        # Part of the command line of the process that must hear SIGTERM, if a wrapper swallows it.
        self.main_process: str | None = None
        # Parts of the command lines of processes that go on to start the main one.
        self.launchers: tuple[str, ...] = ()
        # How many of the cores the server is pinned to; None for all.
        self.pinned_cores: int | None = None
        # The hub's cache on the host, once it is the plugin's.
        self.hub_cache: Path | None = None
        # The plugin's own caches, as the server sees them, and the compiler's among them.
        self.caches: list[str] = []
        self.compile_cache: str | None = None
        # None until `packages` has been asked.
        self.known_packages: dict[str, str] | None = None

    # What each runtime does in its own way.

    @property
    @abstractmethod
    def software_id(self) -> str:
        """An id that is equal for launches that run the same programs."""

    def exact_software_id(self) -> str:
        """An id that is equal only if every installed package is. It may be slow."""
        return self.software_id

    @abstractmethod
    def _list_packages(self) -> dict[str, str]: ...

    @abstractmethod
    def _add_named_volume(self, name: str, target: str, read_only: bool) -> None: ...

    @abstractmethod
    def mount(self, source: Path, target: str, read_only: bool = True) -> str:
        """Let the server see a path of the host, at `target` if need be. Returns where it does."""

    @abstractmethod
    def seen(self, text: str) -> str:
        """The text, with each path in a volume as the server will see it."""

    @abstractmethod
    def port(self, usual: int) -> int:
        """Choose a port for the server to listen on."""

    @abstractmethod
    def claim_port(self, port: int) -> bool:
        """Use exactly this port. False if another server has it."""

    @abstractmethod
    def as_script(self) -> str:
        """A shell script that starts the same server by hand."""

    def as_portable_script(self) -> str:
        """The same for another host: with none of the plugin's folders, and on a known port."""
        return self.as_script()

    def _add_empty_volume(self, target: str) -> None:
        self.volumes.append(Mount("", target, read_only=False))

    @property
    def least_pause(self) -> float:
        """The seconds to leave between two looks at a starting server, where each is costly."""
        return 0.0

    def avoid_a_list_of_cores(self) -> None:  # noqa: B027
        """Have the cores named as `0-1`, for a server that takes `0,1` for one core."""

    def check(self) -> None:  # noqa: B027
        """Once it is filled in: raise `InputError` for what the runtime can't honour."""

    def use_stand_in(self, flavor: str) -> None:  # noqa: B027
        """Put the simulator's programs for this flavor ahead of the host's, if there are any."""

    def can_share(self, folder: Path) -> bool:
        """Whether the server's writes to this folder would reach this process."""
        return True

    def leave_output_for_a_server(self, progress: Callable[[str], None]) -> None:  # noqa: B027
        """Put a job's output where a later launch can `mount` it. May raise `Failure`."""

    def reclaim(self, folder: Path) -> None:  # noqa: B027
        """Give the files that a server wrote in the folder to the folder's owner."""

    def discard(self) -> None:  # noqa: B027
        """Let go of the workspace and the ports."""

    # Software and variables.

    def packages(self) -> dict[str, str]:
        """The version of each package that is installed where the server runs."""
        if self.known_packages is None:
            self.known_packages = self._list_packages()
        return self.known_packages

    def inherited(self) -> Mapping[str, str]:
        """The variables that the server has unless `env` says otherwise. It may be slow."""
        return self.image.env if self.image else os.environ

    def variable(self, name: str) -> str | None:
        """What the server will see, so far."""
        if name in self.env:
            return self.env[name]
        return self.inherited().get(name)

    def set_default(self, name: str, value: object) -> None:
        """Set a variable, unless the spec or the image has its own."""
        if not self.inherited().get(name):
            self.env.setdefault(name, str(value))

    def expand(self, word: str) -> str:
        """The word with its variables replaced, as a shell command would see it."""
        return Template(word).safe_substitute({**self.inherited(), **self.env})

    def pin(self, variable: str = CORES_VARIABLE, cores: int | None = None) -> None:
        """Keep the server on its cores, or on the first of them."""
        self.pinned_cores = cores
        self.env |= self.devices.pinning(variable, cores)

    # Paths.

    def folder(self) -> str:
        """Where a spec's relative paths start. It may be slow."""
        if self.workdir:
            return self.workdir
        return self.image.workdir if self.image else "/"

    def current_folder(self) -> str:
        """Where the server runs."""
        return self.folder()

    def compile_folder(self) -> str:
        """Where NxD Inference compiles."""
        return self.variable("BASE_COMPILE_WORK_DIR") or "/tmp/nxd_model"

    def is_in_a_cache(self, path: str | None) -> bool:
        return any(f"{path}/".startswith(f"{cache}/") for cache in self.caches)

    def add_volume(self, source: str, target: str) -> None:
        """Add a volume as a spec writes it."""
        path, _, mode = target.partition(":")
        read_only = mode == "ro"
        if source.startswith(NAMED_VOLUME):
            self._add_named_volume(source.removeprefix(NAMED_VOLUME), path, read_only)
            return
        if source.startswith(EMPTY_VOLUME):
            self._add_empty_volume(path)
            return
        if not os.path.exists(source):
            _make_volume(source, read_only)
        self.volumes.append(Mount(source, path.rstrip("/") or "/", read_only))

    def in_volume(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(volume.target) for volume in self.volumes)

    def on_host(self, path: str) -> Path | None:
        """The host's file for a path in the spec, if there is one."""
        return host_file(path, {volume.source: volume.target for volume in self.volumes})

    def visible_on_host(self, path: str) -> Path | None:
        """The host's file for a path as the server sees it. A container sees only its mounts."""
        if self.image and not self.in_volume(path):
            return None
        return self.on_host(path)


def host_file(path: str, volumes: Mapping[Any, str]) -> Path | None:
    """The host's file for a path that a server with these volumes is given, if there is one."""
    wanted = Path(path)
    sources = {target.partition(":")[0]: source for source, target in volumes.items()}
    for target in sorted(sources, key=len, reverse=True):
        if wanted.is_relative_to(target):
            wanted = Path(sources[target], wanted.relative_to(target))
            break
    if wanted.is_absolute() and wanted.exists():
        return wanted
    return None


def _make_volume(source: str, read_only: bool) -> None:
    """The engine would make it too, but give it to root."""
    if read_only:
        raise InputError(f"the volume {source} does not exist, and it is mounted read-only")
    try:
        os.makedirs(source, exist_ok=True)
    except OSError as error:
        raise InputError(f"the volume {source} does not exist, and {error}") from None
