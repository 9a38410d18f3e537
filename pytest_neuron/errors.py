"""The plugin's own errors."""

from __future__ import annotations

from typing import Any


class NeuronError(Exception):
    """The base of every error that the plugin raises."""


class InputError(NeuronError, ValueError):
    """A setting, marker, spec or file can't be used as given."""


class DriverError(NeuronError):
    """Neuron hardware is here, but its driver doesn't work."""


class Unsuitable(NeuronError):
    """This host can never serve the need."""


class OtherChip(Unsuitable):
    """The need is for another chip than this host has."""


class LeaseError(NeuronError):
    """Cores could not be leased."""


class ReleaseError(NeuronError):
    """Cores were not seen to be free after their user had stopped."""


class EngineError(NeuronError):
    """The container engine is missing, silent or refused a request."""

    def __init__(self, problem: str, way_out: str = "") -> None:
        super().__init__(f"{problem}. {way_out}" if way_out else problem)
        self.problem = problem
        self.way_out = way_out


class RequestError(NeuronError):
    """A server did not answer a request as it should. `status` is its reply's, if it gave one."""

    def __init__(self, message: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.timed_out = timed_out


class BrokenOff(RequestError):
    """A connection was refused, or lost before the reply's end, as when the server dies."""


class WrongModel(RequestError):
    """A reply says that it came from another model than the one that was asked."""


class ServerFault(NeuronError):
    """A server did what no test may pass on, and the test that used it did not notice."""


class ServerDied(ServerFault, AssertionError):
    """A server ended by itself, or failed to load. Nothing that is asserted of it holds."""


class NoEvidence(NeuronError):
    """Nothing shows whether an assertion holds. Deliberately not an `AssertionError`."""


class NotOffered(NoEvidence):
    """The way to the server doesn't pass on a request for this route."""


def hide_expected(excinfo: Any) -> bool:
    """For `__tracebackhide__`: our frames add nothing to our own messages, but do to our bugs."""
    return excinfo is not None and isinstance(excinfo.value, NeuronError | AssertionError)
