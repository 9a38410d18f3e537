"""A testcontainers container that holds leased cores."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.engine_options import check_options
from pytest_neuron.core.variables import CORES_VARIABLE, GPUS_VARIABLE
from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.runtimes.docker import gpus
from pytest_neuron.runtimes.docker.brief import Programs
from pytest_neuron.runtimes.docker.connection import FAILURES, DockerConnection, doing
from pytest_neuron.runtimes.docker.device_check import check_devices
from pytest_neuron.runtimes.docker.options import LOOPBACK, holding
from pytest_neuron.runtimes.docker.sweep import sweep_now


class NeuronContainer(DockerContainer):
    """The devices and the core range are applied at the start, so no builder call can drop them."""

    def __init__(
        self,
        image: str,
        command: str | list[str] | None,
        devices: Devices,
        tag: str,
        engine: DockerConnection,
        before_start: Callable[[NeuronContainer], None],
    ) -> None:
        with doing("be reached by testcontainers"):
            super().__init__(image)
        self.image = image
        if command is not None:
            self.with_command(command)
        self._devices = devices
        self._tag = tag
        self._engine = engine
        self._before_start = before_start
        self.with_kwargs()

    def with_kwargs(self, **kwargs: Any) -> NeuronContainer:
        check_options(kwargs, "with_kwargs")
        return super().with_kwargs(**holding(self._devices, self._tag, self._engine, kwargs))

    def start(self) -> NeuronContainer:
        self._before_start(self)
        pins = {name: value for name, value in self._devices.pinning().items() if value}
        for name in pins.keys() & self.env.keys() & {CORES_VARIABLE, GPUS_VARIABLE}:
            if self.env[name] != pins[name]:
                raise InputError(f"{name} comes from the lease; ask with neuron(cores=...)")
        self.env.update(pins | gpus.variables_for(self._devices))
        assignments = [f"{name}={value}" for name, value in self.env.items()]
        options = {**self._kwargs, "environment": assignments}
        check_devices(self._engine, self._programs(), self._tag, self._devices, options)
        ports: dict[str, Any] = self.ports
        for port, outside in ports.items():
            if not isinstance(outside, tuple):
                ports[port] = (LOOPBACK[0], outside)
        # Our watchdog reaps this one. Ryuk would need a pull and the engine's socket.
        before = testcontainers_config.ryuk_disabled
        testcontainers_config.ryuk_disabled = True
        try:
            return super().start()
        finally:
            testcontainers_config.ryuk_disabled = before

    def _programs(self) -> Programs:
        # The engine makes a missing folder only for the container itself.
        volumes = {
            mount["bind"]: source
            for source, mount in self.volumes.items()
            if os.path.isabs(source) and os.path.exists(source)
        }
        return Programs(self.image, volumes)

    @property
    def is_running(self) -> bool:
        try:
            return self._container is not None and self._details()["State"]["Running"]
        except FAILURES:
            return False

    def get_container_host_ip(self) -> str:
        # In a container, testcontainers would guess the default gateway, which is another machine.
        return self._reach(0)[0] if self._engine.own_network else LOOPBACK[0]

    def get_exposed_port(self, port: int) -> int:
        return self._reach(port)[1]

    def _details(self) -> dict[str, Any]:
        return dict(self._engine.quick.inspect_container(self.get_container_id()))

    def _reach(self, port: int) -> tuple[str, int]:
        with doing("describe the container"):
            details = self._details()
        found = self._engine.reach(details, port)
        if found:
            return found
        if not details["State"]["Running"]:
            raise EngineError(f"the container exited with code {details['State']['ExitCode']}")
        raise InputError(f"port {port} is not published; call with_exposed_ports({port}) first")


class GuestContainer:
    """A test's container as the plugin handles it, with methods that the test need not see."""

    def __init__(self, container: NeuronContainer, tag: str, address: str) -> None:
        self._container = container
        self._tag = tag
        self._address = address

    @property
    def is_running(self) -> bool:
        return self._container.is_running

    def remove(self) -> str | None:
        left = sweep_now(self._tag, self._address, grace=5)
        self._container.get_docker_client().client.close()
        return left
