"""Compiled graphs and downloaded models, kept between runs.

The compiler's locks have no owner and never expire, so one that a killed compile left can't be
told from a live one. Hence each image and model shape has a folder of its own, whose users are
on record: when it has none, every lock in it is stale.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_neuron.core.launch import Launch
from pytest_neuron.errors import InputError
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.serving.store import StoreUser, is_used
from pytest_neuron.util.locking import locked
from pytest_neuron.util.redaction import is_secret

_IN_CONTAINER = "/opt/pytest-neuron"
_HUB_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


def _is_as_we_make_it(folder: Path) -> bool:
    """Not so a `models` that was there before, or a link to the user's own hub cache."""
    return folder.lstat().st_mode == stat.S_IFDIR | 0o777


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


class CacheUse:
    """One server's use of the cache."""

    def __init__(
        self, root: Path, spec: Spec, launch: Launch, is_live: Callable[[str], bool]
    ) -> None:
        """`is_live` says whether the server with some tag may outlive its run's locks."""
        devices = launch.devices
        physical_cores = len(devices.cores) * devices.lnc
        key = _digest(spec.kind, list(spec.shape()), devices.family, devices.lnc, physical_cores)
        image = launch.software_id.rpartition(":")[2][:16]
        self._root = root
        self._launch = launch
        self._is_live = is_live
        self._folder = root / "compile" / image / key
        self._graphs = self._folder / "graphs"
        self._users = self._folder / "users"
        self._record = self._users / launch.tag
        env = sorted((name, str(value)) for name, value in spec.env.items() if not is_secret(name))
        self._turn = self._folder / f"{_digest(env, spec.volumes)}.turn"
        self._warm = self._turn.with_suffix(".warm")
        self.was_warm = False
        self._user = StoreUser(root / "compile")
        self._mounted: list[Path] = []

    def attach(self, variables: Mapping[str, str]) -> str | None:
        """Point the launch at the cache, unless the spec has its own. May return a warning."""
        launch = self._launch
        if not launch.shares_caches:
            return None
        try:
            # At once, since it may wait long for its turn before it is on record as a user.
            self._user.join(self._users)
            if not launch.can_share(self._root):
                return (
                    f"nothing is cached: the engine can't see {self._root}; "
                    "put --neuron-cache-dir on a folder that pytest shares with the engine"
                )
            graphs = self._mount(self._graphs, "graphs")
            if not self._has_own_hub_cache():
                launch.hub_cache = self._root / "models"
                launch.env |= dict.fromkeys(_HUB_VARIABLES, self._mount(launch.hub_cache, "hub"))
        except OSError as error:
            raise InputError(
                f"can't use the cache in {self._root} ({error.strerror}); give another "
                "--neuron-cache-dir"
            ) from None
        launch.compile_cache = graphs
        launch.set_default("NEURON_COMPILE_CACHE_URL", graphs)
        for name, folder in variables.items():
            launch.set_default(name, f"{graphs}/{folder}")
        return None

    def _has_own_hub_cache(self) -> bool:
        launch = self._launch
        if any("/.cache" in volume.target for volume in launch.volumes):
            return True
        # TGI's and optimum-neuron's images point the hub at /tmp, which is not a choice to keep.
        places = {launch.variable(name) for name in ("HF_HOME", *_HUB_VARIABLES)}
        return bool(places - {None, "/tmp"})

    def _mount(self, folder: Path, name: str) -> str:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o777)  # the image's user is not ours
        target = f"{_IN_CONTAINER}/{name}"
        if folder == self._launch.hub_cache and not _is_as_we_make_it(folder):
            # As a volume of the user's, its files keep their owners and modes.
            self._launch.add_volume(str(folder), target)
            return self._launch.seen(target)
        self._mounted.append(folder)
        seen = self._launch.mount(folder, target, read_only=False)
        self._launch.caches.append(seen)
        return seen

    def try_to_begin(self) -> bool:
        """False while another server is doing the same cold compile."""
        if not self._mounted or not self._launch.starts_its_server:
            return True
        may_compile = bool(self._launch.devices.cores) and not self._warm.exists()
        if may_compile and not self._try_to_take(self._turn):
            return False
        self.was_warm = self._warm.exists()
        if self.was_warm:
            self._user.leave(self._turn)
        with locked(self._folder, timeout=300):
            if not self.has_other_users():
                self._clear_unfinished()
            self._try_to_take(self._record)
        return True

    def has_other_users(self) -> bool:
        for record in self._users.iterdir():
            if record == self._record:
                continue
            if is_used(record, self._is_live):
                return True
            record.unlink(missing_ok=True)
        return False

    def _clear_unfinished(self) -> None:
        """An entry with no `model.done` holds a stale lock, or a failure that would be replayed."""
        entries = self._graphs.glob("neuronxcc-*/MODULE_*")
        unfinished = [entry for entry in entries if not os.path.exists(entry / "model.done")]
        locks = list(self._graphs.glob("neuronxcc-*/MODULE_*/*.lock"))
        if unfinished or locks:
            self._reclaim([self._graphs])
        for lock in locks:
            with contextlib.suppress(OSError):
                lock.unlink()
        for entry in unfinished:
            shutil.rmtree(entry, ignore_errors=True)

    def loaded(self) -> None:
        with contextlib.suppress(OSError):
            self._warm.touch()
        self._user.leave(self._turn)

    def end(self, gone: bool) -> None:
        """While the server may live on, its record stays, and so do its locks."""
        was_user = self._record in self._user.paths
        if was_user and gone:
            with contextlib.suppress(OSError):
                self._record.unlink()
        self._user.leave(self._record, self._turn)
        try:
            if was_user and gone:
                self._reclaim(self._mounted)
        finally:
            self._user.leave(self._users)

    def _reclaim(self, folders: list[Path]) -> None:
        for folder in folders:
            self._launch.reclaim(folder)

    def _try_to_take(self, file: Path) -> bool:
        # Not `touch`, which fails on another user's file.
        os.close(os.open(file, os.O_RDONLY | os.O_CREAT, 0o666))
        return self._user.try_to_take(file)
