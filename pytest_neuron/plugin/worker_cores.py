"""--neuron-worker-cores: cores that each test process keeps for as long as it lives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import pytest

from pytest_neuron.backend.backend import Backend
from pytest_neuron.core.values import Need
from pytest_neuron.errors import InputError, NeuronError, Unsuitable
from pytest_neuron.leasing.statedir import StateDir, make_shared_dir
from pytest_neuron.plugin.pins import apply_pins
from pytest_neuron.plugin.report.completeness import only_looks
from pytest_neuron.plugin.role import Role
from pytest_neuron.util.locking import locked
from pytest_neuron.util.ranges import bits, count, name_ids


class WorkerCores:
    """Leases this process's cores, and checks that all of a run's workers can have theirs."""

    def __init__(self, config: pytest.Config, backend: Backend, role: Role) -> None:
        self._config = config
        self._backend = backend
        self._role = role
        self._settings = backend.settings
        self._each = backend.settings.worker_cores
        self._was_tried = False
        # Raised at once, it would only crash a worker, and xdist would start another.
        self.error: NeuronError | None = None

    def lease(self) -> None:
        """Pin this process to cores of its own, if the settings ask for that. Can be repeated."""
        role = self._role
        if not self._each or self._was_tried or self._settings.plan or only_looks(self._config):
            return
        if role.is_early and role.distributes and not role.is_worker:
            return
        self._was_tried = True
        try:
            if self._backend.host.family:
                self.check(workers=1)
                patch = pytest.MonkeyPatch()
                self._config.add_cleanup(patch.undo)
                apply_pins(self._backend.local.leases.lease_for_life(self._each).environment, patch)
        except NeuronError as error:
            self.error = error
            if not role.is_worker:
                raise pytest.UsageError(str(error)) from None

    def check(self, workers: int) -> None:
        """Raise unless so many workers fit on the host together."""
        host = self._backend.host
        if not self._each or not host.family:
            return
        most = self.most_workers()
        if workers > most:
            cores = name_ids(self._settings.accelerator.core, host.cores)
            raise InputError(
                f"--neuron-worker-cores={self._each} for {count(workers, 'worker')} doesn't fit: "
                f"this run may use {cores}, enough for "
                f"{count(most, 'worker')}. Lower it, or -n."
            )

    def most_workers(self) -> int:
        if not self._each:
            return self._backend.host.width
        try:
            (want,) = self._backend.local.machine.wants([Need(cores=self._each)])
        except Unsuitable:
            return 0
        workers = 0
        first_free = 0
        for start in bits(want.starts):
            if start >= first_free:
                workers += 1
                first_free = start + want.size
        return workers

    @contextlib.contextmanager
    def turn_to_gather(self) -> Iterator[None]:
        """Held while workers take their own cores: two runs with half each would wait for ever."""
        if not self._each or self._role.has_remote_workers or not self._backend.host.family:
            yield
            return
        state = StateDir(self._backend.local.machine.paths.state_dir)
        folder = state.path / "gathering"
        with contextlib.ExitStack() as stack:
            try:
                make_shared_dir(folder)
                stack.enter_context(locked(folder, self._settings.lease_timeout))
            except TimeoutError:
                raise pytest.UsageError(
                    "another run's workers were still waiting for their cores when "
                    "--neuron-lease-timeout ran out"
                ) from None
            except OSError as error:
                raise pytest.UsageError(str(state.explain(error))) from None
            yield
