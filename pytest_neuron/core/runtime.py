"""The interface of a runtime: where a server runs."""

from __future__ import annotations

import ipaddress
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

from pytest_neuron.core.commons import Commons
from pytest_neuron.core.devices import Devices
from pytest_neuron.core.launch import Image, Launch
from pytest_neuron.core.log import Log
from pytest_neuron.core.readiness import Failure
from pytest_neuron.errors import InputError

AnyLaunch = TypeVar("AnyLaunch", bound=Launch)

_LONGEST_LAG_OF_AN_EXIT = 5.0


@dataclass(frozen=True)
class Endpoint:
    """Where this process reaches one of a workload's ports."""

    host: str
    port: int

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified


@dataclass(frozen=True)
class Exit:
    """How a workload ended. The code is None if it was removed from outside."""

    code: int | None
    out_of_memory: bool = False
    # Where the runtime knows more than the code and the log would tell.
    failure: Failure | None = None


class Pending(NamedTuple):
    """Why a workload that was started does not run yet."""

    phase: str
    words: str

    def __str__(self) -> str:
        return f"{self.phase} ({self.words})" if self.words else self.phase


@dataclass(frozen=True)
class Health:
    """What a workload's own health check has shown so far."""

    status: Literal["unchecked", "starting", "healthy", "unhealthy"]
    # Of the latest check.
    output: str = ""


class StoredFile(NamedTuple):
    """A plain file, by its path as a workload sees it."""

    path: str
    size: int
    modified: float


class Workload(ABC):
    """One started process, container or pod."""

    def __init__(self, on_end: Callable[[Exit], None]) -> None:
        """`on_end` is called once the log has been read, before anyone who waits is woken."""
        self.exit: Exit | None = None
        self._ended = threading.Event()
        self._on_end = on_end

    @property
    def has_ended(self) -> bool:
        """Whether it is known to have ended. `wait` makes sure."""
        return self._ended.is_set()

    def wait(self, timeout: float) -> Exit | None:
        """Wait for its exit. None if it still runs after `timeout`."""
        if not self._ended.wait(timeout) and self._has_exited():
            self._ended.wait(_LONGEST_LAG_OF_AN_EXIT)
        return self.exit

    def pending(self, timeout: float) -> Pending | None:
        """Wait for it to run or end, and say why it hasn't. It ends if it waits too long."""
        return None

    def begin_stop(self, grace: float, patience: float) -> Callable[[], str | None]:
        """Return at once, with a function that waits for the stop and says what is left."""
        leftovers: list[str | None] = []

        def stop() -> None:
            leftovers.append(self.stop(grace, patience))

        def finish() -> str | None:
            stopping.join()
            return leftovers[0]

        stopping = threading.Thread(target=stop, daemon=True)
        stopping.start()
        return finish

    def _end(self, exit: Exit) -> None:
        self.exit = exit
        self._on_end(exit)
        self._ended.set()

    @abstractmethod
    def _has_exited(self) -> bool:
        """Ask now, since the news of an exit lags it. False where that can't be told."""

    @abstractmethod
    def endpoint(self, port: int) -> Endpoint: ...

    @abstractmethod
    def listens_alone(self, port: int) -> bool | None:
        """Whether all answers on this port are its own; None if that can't be told."""

    @abstractmethod
    def processes(self) -> dict[int, str] | None:
        """Command lines by pid, or None if they can't be listed."""

    def pids(self) -> set[int]:
        """Its processes, as this process numbers them. Empty if they can't be seen."""
        return set(self.processes() or ())

    @abstractmethod
    def read_file(self, path: str) -> bytes | None:
        """A small file, by its path as the server sees it."""

    def list_files(self, path: str, depth: int, seconds: float) -> list[StoredFile]:
        """This file, or those up to `depth` levels below it, as far as they can be seen in time.

        It works after the workload's exit, until its stop. Links are left out.
        """
        return []

    def read_part(self, path: str, start: int, size: int) -> bytes | None:
        """Bytes of a file that `list_files` gave."""
        return None

    def outage(self) -> Failure | None:
        """What keeps it out of reach now, if that is a fault on the way to it."""
        return None

    def health(self) -> Health | None:
        """What its own health check shows; None if that can't be told."""
        return None

    @abstractmethod
    def stop(self, grace: float, patience: float) -> str | None:
        """Ask, then kill. Says what is left if, `patience` later, anything is."""


@dataclass(frozen=True)
class Target:
    """The port of a running server that a job is to reach."""

    # That of its launch; None for an attached server.
    tag: str | None
    port: int
    # Where this process reaches it.
    endpoint: Endpoint


class Runtime(ABC, Generic[AnyLaunch]):
    """Starts and ends workloads, and knows nothing of what they are."""

    # Whether a workload can be started while another still has its cores, and then waits for them.
    queues_for_cores: ClassVar[bool] = False

    @property
    @abstractmethod
    def address(self) -> str:
        """Where another process would look for what this runtime started."""

    @abstractmethod
    def image(
        self, name: str | None, timeout: float, progress: Callable[[str], None]
    ) -> Image | None:
        """Pull an image if need be. None means that the host's own programs run."""

    @abstractmethod
    def prepare(self, tag: str, image: Image | None, devices: Devices) -> AnyLaunch:
        """An empty launch, for a kind to fill in."""

    @abstractmethod
    def start(self, launch: AnyLaunch, log: Log, on_end: Callable[[Exit], None]) -> Workload:
        """Start the launch. Raises `EngineError` if it can't."""

    @abstractmethod
    def sweep(self, tag: str, grace: float) -> str | None:
        """End all that was started under a tag, and say what is left."""

    def unknown_inputs(self) -> list[str]:
        """What it gives every workload, with content that can't be seen from here."""
        return []

    def route(self, launch: AnyLaunch, target: Target) -> Endpoint:
        """Let a launch reach a server, and say where it does. By default, where we do."""
        return target.endpoint

    def commons(self, tag: str) -> Commons:
        """What the members of a group will share. A sweep of the tag removes it too."""
        raise InputError("a group can't be attached to")

    def place(self, launch: AnyLaunch) -> Pending | None:
        """Have a group's member hold its place ahead of its start, and say why it has none yet.

        It is asked until it gives None, and may raise `Failure`. A sweep gives the place up.
        """
        return None

    def close(self) -> None:
        """Close its connections."""


class Sweep(Protocol):
    """Ends all under a tag, in the runtimes at these addresses, and says what is left."""

    def __call__(
        self, tag: str, addresses: list[str], grace: float, touch: bool = True
    ) -> str | None: ...


class Guest(Protocol):
    """A container that a test starts by itself, on all of its cores."""

    @property
    def is_running(self) -> bool: ...

    def remove(self) -> str | None:
        """Says what is left, if anything is."""
