"""The connection to a Docker engine, and this process's place in relation to it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import docker
import requests
import urllib3

from pytest_neuron.errors import EngineError
from pytest_neuron.util.tags import TAG_LABEL, UID_LABEL, is_under

# The SDK lets its HTTP libraries' errors through.
FAILURES = (
    docker.errors.DockerException,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    OSError,
)
TIMEOUT = 60
QUICK_TIMEOUT = 5
# What each layer of the engine puts before the reason why a container did not start.
_PREFIXES = re.compile(
    r"(?:failed to create (?:task for container|shim task|shim)|(?:OCI runtime|runc) create failed"
    r"|unable to start container process|error during container init): "
)


def reason(error: BaseException) -> str:
    if isinstance(error, docker.errors.APIError):
        return _PREFIXES.sub("", str(error.explanation or error))
    text = str(error)
    found = re.search(
        r"Permission denied|No such file or directory|Connection refused|timed out", text
    )
    return found[0].lower() if found else text[:200]


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        raise EngineError(f"Docker could not {what}: {reason(error)}") from None


class DockerConnection:
    """Clients for one local engine: `client` for slow requests, and `quick` for the rest."""

    def __init__(self, address: str | None = None) -> None:
        """The engine at a Unix socket, or by default the one that the environment selects."""
        self.address = address or os.environ.get("DOCKER_HOST") or ""
        _refuse_remote(self.address)
        try:
            version = self._greet(address)
            self.client = self._client(address, version, TIMEOUT)
            _teach_to_unset(self.client.api)
            self.quick = self._client(address, version, QUICK_TIMEOUT).api
        except FAILURES as error:
            fix = "Start one, set DOCKER_HOST"
            if isinstance(error, PermissionError):
                fix = "Join the docker group"
            where = self.address or "the default socket"
            raise EngineError(
                f"no Docker engine answers at {where} ({reason(error)})",
                f"{fix}, or use --neuron-runtime=process.",
            ) from None

    def _greet(self, address: str | None) -> str:
        """Settle the engine's address, and return the version of its API."""
        # A stated version keeps the SDK from calling before the address is checked.
        with contextlib.closing(self._client(address, "1.41", QUICK_TIMEOUT)) as first:
            adapter = getattr(first.api, "_custom_adapter", None)
            socket_path = getattr(adapter, "socket_path", None)
            self.address = f"unix://{socket_path}" if socket_path else first.api.base_url
            _refuse_remote(self.address)
            if socket_path:  # the SDK leaks its socket when it can't connect
                with socket.socket(socket.AF_UNIX) as trial:
                    trial.settimeout(QUICK_TIMEOUT)
                    trial.connect(socket_path)
            return str(first.api.version(api_version=False)["ApiVersion"])

    @staticmethod
    def _client(address: str | None, version: str, timeout: int) -> docker.DockerClient:
        if address:
            return docker.DockerClient(address, version=version, timeout=timeout)
        return docker.from_env(version=version, timeout=timeout)

    def close(self) -> None:
        self.client.close()
        self.quick.close()

    def containers_under(self, prefix: str = "") -> list[dict[str, Any]]:
        """The plugin's containers under a tag, or all of them. Adds `tag` and `uid` to each."""
        with doing("list containers"):
            listed = self.quick.containers(all=True, filters={"label": TAG_LABEL})
        found = [
            {**entry, "tag": entry["Labels"][TAG_LABEL], "uid": entry["Labels"].get(UID_LABEL)}
            for entry in listed
        ]
        return [entry for entry in found if not prefix or is_under(entry["tag"], prefix)]

    @functools.cached_property
    def name(self) -> str:
        """`Docker 28.5.2` or `podman 5.8.2`."""
        with doing("describe itself"):
            version = self.quick.version()
        parts = [part["Name"] for part in version.get("Components") or ()]
        product = "podman" if "Podman Engine" in parts else "Docker"
        return f"{product} {version['Version']}"

    @property
    def is_podman(self) -> bool:
        return self.name.startswith("podman")

    @functools.cached_property
    def cdi_devices(self) -> frozenset[str]:
        """The names of the CDI devices that it has found. Older engines don't list them."""
        with doing("describe itself"):
            found = self.client.info().get("DiscoveredDevices") or ()
        return frozenset(device["ID"] for device in found if device["Source"] == "cdi")

    @functools.cached_property
    def is_rootless(self) -> bool:
        """Whether the engine runs as an ordinary user, who is root in its containers."""
        with doing("describe itself"):
            return "name=rootless" in (self.client.info().get("SecurityOptions") or ())

    @functools.cached_property
    def own_container(self) -> dict[str, Any] | None:
        """This process's container, if it is one of this engine's."""
        try:
            mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
        except OSError:
            return None
        found = re.search(r"/([0-9a-f]{64})/(?:userdata/)?hostname /etc/hostname ", mounts)
        if not found:
            return None
        with doing("describe the container that pytest runs in"):
            try:
                return dict(self.quick.inspect_container(found[1]))
            except docker.errors.NotFound:
                return None

    @property
    def own_network(self) -> str | None:
        """The network that servers must join to be reached, where loopback won't do."""
        if self.own_container is None:
            return None
        networks = sorted(self.own_container["NetworkSettings"]["Networks"] or ())
        if "host" in networks:
            return None
        if not networks or networks == ["none"]:
            raise EngineError(
                "pytest runs in a container with no network of its own, so it could not reach a "
                "server",
                "Give it a bridge network or the host's.",
            )
        return str(networks[0])

    def host_path(self, path: str | Path) -> str | None:
        """A path of ours as the engine knows it; None if it exists only in our container."""
        if self.own_container is None:
            return str(path)
        real = PurePosixPath(os.path.realpath(path))
        mounts = [m for m in self.own_container["Mounts"] if real.is_relative_to(m["Destination"])]
        deepest = max(mounts, key=lambda mount: len(mount["Destination"]), default=None)
        if not deepest or not deepest.get("Source"):
            return None
        return str(deepest["Source"] / real.relative_to(deepest["Destination"]))

    def reach(self, details: dict[str, Any], port: int) -> tuple[str, int] | None:
        """Loopback, or the address that the engine reports for the container. Never a guess."""
        settings = details["NetworkSettings"]
        network = self.own_network
        if network:
            address = (settings["Networks"].get(network) or {}).get("IPAddress")
            return (address, port) if address else None
        bindings = (settings["Ports"] or {}).get(f"{port}/tcp")
        return ("127.0.0.1", int(bindings[0]["HostPort"])) if bindings else None


def _teach_to_unset(api: Any) -> None:
    """Have a name with no value remove an image's variable on podman, as it does on Docker.

    podman wants it in a field of its own, which Docker ignores and the SDK has no argument for.
    """
    create = api.create_container_from_config

    def create_and_unset(config: dict[str, Any], *args: Any, **options: Any) -> Any:
        names = [variable for variable in config.get("Env") or () if "=" not in variable]
        return create({**config, "UnsetEnv": names}, *args, **options)

    api.create_container_from_config = create_and_unset


def _refuse_remote(address: str | None) -> None:
    if not address or address.startswith("unix:"):
        return
    url = urlsplit(address if "//" in address else f"tcp://{address}")
    if "ssh" in url.scheme or url.hostname not in ("localhost", "127.0.0.1", "::1"):
        raise EngineError(
            f"the Docker engine at {url.scheme}://{url.hostname} is not on this host, "
            "where the cores "
            "are leased",
            "Use this host's socket, or --neuron-runtime=process.",
        )
