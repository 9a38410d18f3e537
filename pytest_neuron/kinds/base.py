"""The interface of a kind: what a server is."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

from pytest_neuron.core.accelerators import NVIDIA, Accelerator
from pytest_neuron.core.launch import Launch
from pytest_neuron.core.log import line_of
from pytest_neuron.core.readiness import Failure, NotReady, Reason
from pytest_neuron.core.runtime import Exit
from pytest_neuron.diagnosis.versions import known_conflict, runtime_version
from pytest_neuron.errors import InputError, hide_expected
from pytest_neuron.kinds import flags
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.client import Client, Reply
from pytest_neuron.probes.evidence import Reading, Source
from pytest_neuron.probes.model_client import ModelClient

__tracebackhide__ = hide_expected

ItsSpec = TypeVar("ItsSpec")
# For each phase of a start, the words in the log that show it.
PhaseMarks = Mapping[str, tuple[str, ...]]

# A server whose log is silenced or reworded never prints the line that is waited for.
LONGEST_LOG_LAG = 5.0


class ServerKind(ABC, Generic[ItsSpec]):
    """Launches one server, tells when it is ready, and finds the evidence of what it selected.

    A new kind needs `configure` and `ready`, and no more.
    """

    # The server's own words for giving up. Nothing that merely looks bad belongs here.
    terminal_line: re.Pattern[str] | None = None
    # A server that logs every request is probed seldom, and again whenever it prints this.
    ready_hint: ClassVar[re.Pattern[str] | None] = None
    # Once this has been read, so has all that the log says about the load.
    last_line_of_a_start: re.Pattern[str] | None = None
    # Its own marks. Those of the Neuron SDK count for every kind.
    phase_marks: ClassVar[PhaseMarks] = {}
    # False if only a report needs its packages. Listing an image's takes a container.
    needs_packages: ClassVar[bool] = True
    # Whether the simulator has a program that plays it.
    has_stand_in: ClassVar[bool] = True
    # Its phase until the log shows another, and how a start that outlasts its limit is told.
    first_phase: ClassVar[str] = "starting"
    overdue: ClassVar[str] = "was not ready"
    # The setting that gives it longer.
    time_limit: ClassVar[str] = "load_timeout or --neuron-load-timeout"

    flavor: str | None = None
    # The name that requests give, and the model that the server itself says is behind it.
    model: str | None = None
    served: str | None = None
    # 0 for a program that takes no requests.
    port = 0
    management: Client | None = None

    def __init__(self, spec: ItsSpec, launch: Launch, access: ServerAccess) -> None:
        self.spec = spec
        self.launch = launch
        self.access = access
        self.log = access.log
        self.client = access.client(lambda: self.port)
        # A kind whose server has requests of its own replaces this, as it is made.
        self.model_client = ModelClient(self.client)

    # Before there is a launch.

    @classmethod
    def default_image(cls, spec: ItsSpec, family: str | None) -> str | None:
        """The image for a spec that names none, on a chip of this family."""
        return None

    @classmethod
    def accelerators(cls, spec: ItsSpec) -> tuple[Accelerator, ...]:
        """Those that the spec can run on. Empty if only its test's `family` can tell."""
        return ()

    @classmethod
    def for_url(cls, url: str) -> type[ServerKind[Any]]:
        """The kind that tests a server which is already running there."""
        raise InputError("this kind of server can't be attached to; leave out url")

    # The launch.

    @abstractmethod
    def configure(self) -> None:
        """Fill in the launch: its command, variables, ports and mounts. Starts nothing."""

    def cache_variables(self) -> dict[str, str]:
        """Further variables that name a compile cache, each with a name for its folder."""
        return {}

    @property
    def uses_neuronx(self) -> bool:
        """Whether this flavor always runs on the SDK for inf2 and later."""
        return False

    @property
    def is_on_gpus(self) -> bool:
        return self.launch.devices.accelerator == NVIDIA

    def is_accelerated(self, packages: Mapping[str, str]) -> bool:
        """Whether it is meant to run on the cores, so that leaving them unused is news."""
        return self.uses_neuronx or any("neuron" in name for name in packages)

    def check_chip(self, packages: Mapping[str, str]) -> None:
        """Raise `Failure` if this software can't run on the leased chip."""
        family = self.launch.devices.family
        for_inf1 = "torch-neuron" in packages or "neuron-cc" in packages
        for_later = any("neuronx" in name and not name.startswith("aws-") for name in packages)
        if self.is_on_gpus:
            if self.uses_neuronx:
                raise wrong_chip(self.launch, self.flavor, "Neuron")
        elif family == "inf1":
            if self.uses_neuronx or (for_later and not for_inf1):
                raise wrong_chip(self.launch, self.flavor, "inf2, trn1 and later")
        elif family != "unknown" and for_inf1 and not for_later:
            raise wrong_chip(self.launch, self.flavor, "inf1")

    def doubts(self, packages: Mapping[str, str]) -> list[str]:
        """What is known against this launch, each with its way out. None of it is sure."""
        devices = self.launch.devices
        runtime = runtime_version(self.launch.image_name, packages)
        conflict = known_conflict(devices.driver_version, runtime, devices.family)
        if conflict is None:
            return []
        return [f"{conflict}. Install driver 2.27 or 2.28, which run every default image"]

    def use_key(self, key: str | None) -> None:
        """Send this as the bearer token of every request."""
        if not key:
            return
        if key.startswith("$"):
            key = self.launch.expand(key)
        self.log.redact.add(key)
        self.client.headers["Authorization"] = f"Bearer {key}"

    # The start.

    def set_up(self) -> NotReady | None:
        """Change a server that the plugin started. It is called until it returns None."""
        return None

    @abstractmethod
    def ready(self) -> NotReady | None:
        """Why the model is not loaded in every worker now; None if it is. This only reads."""

    def ready_with_peers(self) -> NotReady | None:
        """What a group's entry can show only once every member is ready."""
        return None

    def not_ready_after(self, reply: Reply, path: str) -> NotReady:
        """Words a bad answer. Raises `Failure` for one that the server will keep giving."""
        return NotReady(reply.describe(path))

    def failure_in(self, lines: str) -> Failure | None:
        """The server's own words for giving up, if these new lines of its log hold them."""
        found = self.terminal_line.search(lines) if self.terminal_line else None
        if found:
            return Failure(f"gave up: {line_of(found)}")
        return None

    def failure_at(self, exit: Exit) -> Failure | None:
        """What it means that the workload has ended."""
        return Failure("exited", Reason.EXITED)

    # Evidence.

    def why_it_needs_a_peer(self) -> str | None:
        """Why it can answer only together with another server, if that is so."""
        return None

    def other_model(self) -> str | None:
        """How the served model differs from the spec's; None if it is that one.

        Raises `NoEvidence` if the server doesn't say which it serves.
        """
        return None

    def asked(self) -> dict[str, Any]:
        """The settings that the server was given."""
        return {}

    def sources(self) -> list[Source]:
        """Where the settings that it selected can be read, the best place first."""
        return []

    def caps(self) -> Reading:
        """The limits that may keep it below the batch size or length that it was built for."""
        return {}

    def hazards(self, selected: Mapping[str, Any]) -> list[str]:
        """What its settings allow that would harm it, each with its way out."""
        return []

    def measure_batch_size(self, **request: Any) -> tuple[int, str]:
        """The largest batch that forms under load, and the proof of it."""
        expected = flags.number(self.asked().get("batch_size"))
        return self.model_client.measure_batch_size(request, expected)


def wrong_chip(launch: Launch, flavor: str | None, runs_on: str) -> Failure:
    """The failure of a launch whose software runs only on other chips."""
    what = launch.image_name or f"the {flavor} flavor"
    evidence = f"{what} runs on {runs_on}, and this host is {launch.devices.family}"
    return Failure(
        "can't run on this chip", Reason.NOT_STARTED, "driver-runtime-mismatch", evidence
    )
