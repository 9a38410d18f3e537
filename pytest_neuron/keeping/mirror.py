"""The runtime of a kept server, in the run that uses it. It starts nothing, and asks the keeper."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.launch import Image, Launch
from pytest_neuron.core.log import Log
from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.runtime import Endpoint, Exit, Health, Runtime, StoredFile, Workload
from pytest_neuron.core.values import Observation, Placement, Release, Sighting, SourceReading
from pytest_neuron.keeping.keeper import Keeper
from pytest_neuron.keeping.kept_launch import KeptServer
from pytest_neuron.keeping.messages import News, Prepared
from pytest_neuron.keeping.use import Use
from pytest_neuron.keeping.wire import Channel, KeeperGone

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_NOWHERE = Endpoint("127.0.0.1", 0)
_GONE = "its keeper has ended"


class Original:
    """One server in the keeper."""

    def __init__(self, use: Use, index: int, prepared: Prepared) -> None:
        self.prepared = prepared
        self.use = use
        self._link = use.link
        self._index = index
        # Hears of a failure that only the keeper can see, such as one in the set-up.
        self.on_failure: Callable[[Failure], None] = lambda failure: None

    def ask(
        self,
        method: Callable[Concatenate[KeptServer, Arguments], Value],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Value:
        """Run one of the server's methods in the keeper."""
        return self._link.call(Keeper.ask, self._index, method, *arguments, **named)

    def ask_or(
        self,
        otherwise: Value,
        method: Callable[Concatenate[KeptServer, Arguments], Value],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Value:
        """`otherwise` stands for the answer of a keeper that has ended."""
        try:
            return self.ask(method, *arguments, **named)
        except KeeperGone:
            return otherwise

    def halt(self, grace: float) -> str | None:
        """Says what is left."""
        try:
            return self._link.call(Keeper.halt, self._index, grace)
        except KeeperGone:
            return None

    def release(self) -> Release:
        try:
            return self._link.call(Keeper.release, self._index)
        except KeeperGone:
            return Release("unverified", (SourceReading("keep", None, _GONE),))

    def follow(self) -> Channel:
        return self._link.follow(self._index, self.prepared.use_offset)

    def next_news(self, channel: Channel) -> News:
        news: News = self._link.receive(channel)
        return news


class MirrorLaunch(Launch):
    """Gives a kind the answers that the keeper's launch gave, to bring it to the same state."""

    starts_its_server = False

    def __init__(self, original: Original) -> None:
        prepared = original.prepared
        super().__init__(prepared.tag, prepared.image, prepared.devices, prepared.workspace)
        vars(self)["listen_on"] = prepared.listen_on
        self.original = original
        self.has_stand_ins = prepared.has_stand_ins
        self.volumes = prepared.volumes
        self._chosen_ports = iter(prepared.ports)

    @property
    def software_id(self) -> str:
        return self.original.prepared.software_id

    def _list_packages(self) -> dict[str, str]:
        return self.original.ask(KeptServer.packages)

    def add_volume(self, source: str, target: str) -> None:
        """It has the keeper's."""

    def _add_named_volume(self, name: str, target: str, read_only: bool) -> None:
        """It has the keeper's."""

    def mount(self, source: Path, target: str, read_only: bool = True) -> str:
        return target if self.image else str(source)

    def seen(self, text: str) -> str:
        if not self.volumes:
            return text
        return self.original.ask(KeptServer.seen, text)

    def port(self, usual: int) -> int:
        port = next(self._chosen_ports, usual)
        self.stands_for[port] = usual
        return port

    def claim_port(self, port: int) -> bool:
        return next(self._chosen_ports, None) == port

    def as_script(self) -> str:
        return self.original.ask_or("", KeptServer.as_script)

    def as_portable_script(self) -> str:
        return self.original.ask_or("", KeptServer.as_portable_script)

    def current_folder(self) -> str:
        return self.original.ask_or(self.workspace, KeptServer.current_folder)

    def compile_folder(self) -> str:
        return self.original.ask_or(self.workspace, KeptServer.compile_folder)


class MirrorWorkload(Workload):
    """Copies the log of the server's start and of this use, and none that earlier uses caused.

    Its ports lead nowhere until the keeper has found it ready.
    """

    def __init__(self, original: Original, log: Log, on_end: Callable[[Exit], None]) -> None:
        super().__init__(on_end)
        self._original = original
        self._log = log
        self._endpoints: dict[int, Endpoint] = {}
        self._has_let_go = False
        # A run that has to wait for the load reads all of its log as it comes.
        if original.prepared.start_size:
            self._copy_the_start()
        log.search_the_original = self._lines_matching
        self._channel = original.follow()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    def _copy_the_start(self) -> None:
        prepared = self._original.prepared
        offset = 0
        while offset < prepared.start_size:
            lines = self._original.ask(KeptServer.read_start, offset)
            if not lines:
                self._log.note_loss("its keeper's file was cut short")
                break
            offset += len(lines)
            if not prepared.is_start_masked:
                lines = self._log.redact(lines.decode(errors="replace")).encode()
            self._log.inherit(lines)
        self._log.recall(prepared.signs_of_readiness)

    def _lines_matching(self, pattern: re.Pattern[str]) -> str | None:
        """Evidence is of the server's whole life, such as a compile during an earlier run."""
        if self._has_let_go:
            return None
        return self._original.ask_or(None, KeptServer.lines_matching, pattern)

    def _follow(self) -> None:
        try:
            exit = self._copy_the_log()
        except KeeperGone as error:
            exit = Exit(None, failure=Failure(f"was lost: {error}"))
        self._channel.close()
        self._log.close()
        if not self._has_let_go:
            self._end(exit)

    def _copy_the_log(self) -> Exit:
        while True:
            news = self._original.next_news(self._channel)
            self._log.write(news.text)
            if news.loss:
                self._log.note_loss(news.loss)
            self._endpoints = news.endpoints or self._endpoints
            if news.exit:
                return news.exit
            if news.failure:
                self._original.on_failure(news.failure)

    def _has_exited(self) -> bool:
        return not self._has_let_go and self._original.ask_or(True, KeptServer.has_exited)

    def endpoint(self, port: int) -> Endpoint:
        return self._endpoints.get(port, _NOWHERE)

    def listens_alone(self, port: int) -> bool | None:
        return self._original.ask_or(None, KeptServer.listens_alone, port)

    def processes(self) -> dict[int, str] | None:
        return self._original.ask_or(None, KeptServer.processes)

    def read_file(self, path: str) -> bytes | None:
        return self._original.ask_or(None, KeptServer.read_file, path)

    def list_files(self, path: str, depth: int, seconds: float) -> list[StoredFile]:
        files = self._original.ask_or(None, KeptServer.list_files, path, depth, seconds)
        return files or []

    def read_part(self, path: str, start: int, size: int) -> bytes | None:
        return self._original.ask_or(None, KeptServer.read_part, path, start, size)

    def health(self) -> Health | None:
        return self._original.ask_or(None, KeptServer.health)

    def stop(self, grace: float, patience: float) -> str | None:
        leftover = None
        if not self._original.use.decide_to_stay():
            leftover = self._original.halt(grace)
            if self._original.ask_or(False, KeptServer.has_exited):
                self._ended.wait(patience)
        self.let_go()
        return leftover

    def let_go(self) -> None:
        # Another run may be given the server now.
        self._has_let_go = True
        self._channel.hang_up()
        self._follower.join()
        self._endpoints = {}


class MirrorPortion:
    """A `Portion` of the keeper's lease."""

    def __init__(self, original: Original) -> None:
        prepared = original.prepared
        self.tag = prepared.tag
        self.holder = prepared.holder
        self.devices = prepared.devices
        self.on_the_host = prepared.on_the_host
        self.history: list[tuple[str, float]] = []
        self.release: Release | None = None
        self._original = original
        self.sighting = Sighting()

    def calibrate(self, loaded: bool = False) -> None:
        """The keeper does."""

    def note_processes(self, workload: Workload) -> None:
        """The keeper does."""

    def glance(self, workload: Workload, pinned: int | None) -> None:
        self.sighting = self._original.ask_or(self.sighting, KeptServer.sighting)

    def observe(self, workload: Workload, pinned: int | None) -> Placement:
        placement: Placement | None = self._original.ask_or(None, KeptServer.observe)
        return placement or Placement(Observation(None, _GONE), Observation(None, _GONE))

    def describe_holder(self) -> str | None:
        return self._original.ask_or(None, KeptServer.describe_holder)

    def describe_fault(self) -> str | None:
        return self._original.ask_or(None, KeptServer.describe_fault)

    def list_devices(self, fresh: bool) -> str | None:
        return self._original.ask_or(None, KeptServer.list_devices, fresh)

    def await_free(self, timeout: float, leftover: str | None) -> Release:
        if self._original.use.decide_to_stay():
            why = "--neuron-keep leaves it running; to end it, call stop() before its block ends"
            self.release = Release("unverified", (SourceReading("keep", None, why),))
        else:
            self.release = self._original.release()
        return self.release


class MirrorRuntime(Runtime[MirrorLaunch]):
    """Makes a mirror of each of one keeper's servers."""

    address = ""

    def __init__(self, originals: list[Original]) -> None:
        self._originals = {original.prepared.tag: original for original in originals}
        self._workloads: list[MirrorWorkload] = []

    def image(self, name: str | None, timeout: float, progress: Callable[[str], None]) -> None:
        """The keeper has pulled it."""

    def prepare(self, tag: str, image: Image | None, devices: Devices) -> MirrorLaunch:
        return MirrorLaunch(self._originals[tag])

    def start(self, launch: MirrorLaunch, log: Log, on_end: Callable[[Exit], None]) -> Workload:
        self._workloads.append(MirrorWorkload(launch.original, log, on_end))
        return self._workloads[-1]

    def sweep(self, tag: str, grace: float) -> None:
        """The keeper does."""

    def close(self) -> None:
        for workload in self._workloads:
            workload.let_go()
