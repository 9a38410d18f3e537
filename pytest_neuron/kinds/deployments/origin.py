"""What a spec keeps of the compose file or manifest that it was read from."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_neuron.kinds.commands import script_of

# Only the options that leave the request as it is.
_OPTIONS = r"(?: (?:-[fsSq]+|--(?:fail|silent|show-error|quiet|spider|no-verbose|tries=1)|-q?O-))*"
_PLAIN_CALL = re.compile(
    rf"(?:/usr/bin/)?(?P<program>curl|wget){_OPTIONS} ['\"]?(?:http://)?"
    r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0)(?::(?P<port>[0-9]{1,5}))?(?P<path>/[\w./?=-]*)?['\"]?"
    rf"{_OPTIONS}(?: ?> ?/dev/null)?(?: \|\| exit 1)?"
)


@dataclass(frozen=True)
class Origin:
    """The file, and what a test takes from it."""

    file_name: str
    # False if the caller's `command=` has replaced all of the file's.
    has_its_command: bool
    # The names of the parts that a test runs without.
    left_out: tuple[str, ...]
    # `nvidia` if it asks for GPUs, which makes a test of it a GPU test.
    family: str | None = None


@dataclass(frozen=True)
class HttpCheck:
    """A GET that must succeed, or with no path a connection."""

    port: int
    path: str | None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # The program in the container that sends it, if one does.
    program: str | None = None

    def as_curl(self, url: str, timeout: float) -> str:
        """A header's value may be a secret, so it is left for the user to fill in."""
        headers = [word for name, _ in self.headers for word in ("-H", f"{name}: VALUE")]
        return shlex.join(["curl", "-i", "-m", f"{timeout:g}", *headers, f"{url}{self.path}"])


@dataclass(frozen=True, kw_only=True)
class HealthProbe:
    """A manifest's probe, or a compose file's health check."""

    # Its key in the file.
    name: str
    # None for one that is no plain GET, such as a command.
    request: HttpCheck | None
    # The seconds that it may take to answer.
    timeout: float
    # The seconds from the start in which it must first succeed; None if it waits for ever.
    allows: float | None = None


@dataclass(frozen=True, kw_only=True)
class Lifecycle:
    """How a deployment tells that its server is up, and how it stops it."""

    probes: tuple[HealthProbe, ...] = ()
    # The seconds from the start of a stop to SIGKILL, if the file states them.
    grace: float | None = None
    # The seconds that a preStop hook sleeps before SIGTERM; None if it does anything else.
    stop_delay: float | None = 0


def request_in(command: Sequence[str]) -> HttpCheck | None:
    """The GET that a probe's command sends, if it is a plain call of curl or wget on itself."""
    found = _PLAIN_CALL.fullmatch(" ".join((script_of(command) or " ".join(command)).split()))
    if not found:
        return None
    if found["program"] == "curl" and not re.search(r" (?:-[sSq]*f|--fail)", found[0]):
        return None  # it succeeds whatever the status
    return HttpCheck(int(found["port"] or 80), found["path"] or "/", program=found["program"])
