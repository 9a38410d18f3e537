"""A container's `healthcheck`, which the kubelet runs as a readiness probe."""

from __future__ import annotations

import contextlib
import math
import shlex
import time
from collections.abc import Callable, Mapping
from typing import Any

from pytest_neuron.core.runtime import Health
from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes.connection import CONTAINER, ClusterError, Connection, Object
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest, literal
from pytest_neuron.runtimes.kubernetes.watch import PodState

# Docker's defaults.
_SECONDS = {"interval": 30, "timeout": 30, "start_period": 0}
_RETRIES = 3
_READ_EVENTS_EVERY = 5.0
_HIDDEN_COMMAND = "PYTEST_NEURON_SECRET_HEALTH_CHECK"


def add_probe(
    manifest: PodManifest, check: Mapping[str, Any], redact: Callable[[str], str]
) -> None:
    """Give a pod the check. A command that `redact` would mask goes into the Secret."""
    probe = manifest.container["readinessProbe"] = probe_for(check)
    words = _command_of(check)
    if probe and any(redact(word) != word for word in words):
        # The kubelet puts no Secret's value into a probe's words.
        manifest.set_variable(_HIDDEN_COMMAND, shlex.join(words), is_secret=True)
        probe["exec"]["command"] = ["sh", "-c", literal(f'eval "${_HIDDEN_COMMAND}"')]


def _command_of(check: Mapping[str, Any]) -> list[str]:
    """Empty if the check is turned off."""
    test = check.get("test") or ()
    if not test:
        raise InputError("a pod doesn't run its image's health check; give the check a test")
    form, *words = ("CMD-SHELL", test) if isinstance(test, str) else test
    if form == "NONE":
        return []
    return ["sh", "-c", *words] if form == "CMD-SHELL" else words


def probe_for(check: Mapping[str, Any]) -> Object | None:
    """The probe that does what the check does. None if the check is turned off."""
    words = _command_of(check)
    if not words:
        return None
    return {
        "exec": {"command": [literal(word) for word in words]},
        "periodSeconds": _seconds(check, "interval"),
        "timeoutSeconds": _seconds(check, "timeout"),
        "failureThreshold": check.get("retries") or _RETRIES,
    }


def _seconds(check: Mapping[str, Any], name: str) -> int:
    nanoseconds = check.get(name)
    return math.ceil(nanoseconds / 1e9) if nanoseconds else _SECONDS[name]


def health_reader(connection: Connection, options: Mapping[str, Any]) -> HealthReader | None:
    """None unless these options have a check. Without one, every running pod counts as ready."""
    check = options.get("healthcheck")
    if check is None or probe_for(check) is None:
        return None
    return HealthReader(connection, check)


class HealthReader:
    """Tells a pod's health in Docker's terms. The kubelet says only whether it is ready."""

    def __init__(self, connection: Connection, check: Mapping[str, Any]) -> None:
        self._connection = connection
        one_try = max(_seconds(check, "interval"), _seconds(check, "timeout"))
        tries = (check.get("retries") or _RETRIES) + 1
        self._time_to_pass = _seconds(check, "start_period") + tries * one_try
        self._deadline = math.inf
        self._output = ""
        self._next_reading = 0.0

    def read(self, state: PodState) -> Health:
        if not state.is_running:
            return Health("unhealthy" if state.has_ended else "starting", "it does not run")
        now = time.monotonic()
        statuses = state.status["containerStatuses"]
        if any(one["ready"] for one in statuses if one["name"] == CONTAINER):
            # From now on the kubelet counts the failures.
            self._deadline = 0.0
            return Health("healthy")
        self._deadline = min(self._deadline, now + self._time_to_pass)
        is_late = now > self._deadline
        if now >= self._next_reading or (is_late and not self._output):
            self._next_reading = now + _READ_EVENTS_EVERY
            self._read_output(state)
        return Health("unhealthy" if is_late else "starting", self._output)

    def _read_output(self, state: PodState) -> None:
        about_it = f"involvedObject.uid={state.pod['metadata']['uid']},reason=Unhealthy"
        with contextlib.suppress(ClusterError):
            path = self._connection.path("events")
            events = self._connection.call("GET", path, patience=0, fieldSelector=about_it)["items"]
            if events:
                latest = max(events, key=lambda event: event.get("lastTimestamp") or "")
                self._output = latest["message"]
