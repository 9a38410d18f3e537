"""The launch of a pod, which sees nothing of this machine."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

import yaml

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.launch import EMPTY_VOLUME, NAMED_VOLUME, Image, Mount
from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.variables import CORE_COUNT_VARIABLE, CORES_VARIABLE, PINNING_VARIABLES
from pytest_neuron.errors import EngineError, InputError
from pytest_neuron.runtimes.kubernetes import deadlock, options, scripts
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.copies import Copies
from pytest_neuron.runtimes.kubernetes.folders import SharedFolder
from pytest_neuron.runtimes.kubernetes.grant import CORES_USED_VARIABLE
from pytest_neuron.runtimes.kubernetes.images import Contents
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest, literal
from pytest_neuron.runtimes.kubernetes.share import Share
from pytest_neuron.runtimes.kubernetes.watch import SERVER
from pytest_neuron.runtimes.launches import ContainerLaunch
from pytest_neuron.util.ranges import count, format_ids
from pytest_neuron.util.redaction import SecretText, is_secret

_SET_BY_THE_CLUSTER = (*PINNING_VARIABLES, CORE_COUNT_VARIABLE)
_OUT = "out"


class PodLaunch(ContainerLaunch):
    """An image, a command, and what is copied in for it."""

    shares_caches = False
    image: Image
    devices: Share

    def __init__(
        self,
        tag: str,
        image: Image,
        share: Share,
        cluster: Cluster,
        look: Callable[[], Contents],
        jobs_models: dict[Path, SharedFolder],
    ) -> None:
        """`look` finds what is in the image, which may take a pod.

        `jobs_models` has the folders that jobs have left for servers, by the host's path for each.
        """
        super().__init__(tag, image, share, scripts.WORKSPACE)
        self._cluster = cluster
        self._look = look
        self._contents: Contents | None = None
        self._copies = Copies()
        self._takes_a_list_of_cores = True
        # Where a job writes what is to be fetched.
        self.output_in_the_pod: str | None = None
        # Those of Docker, which only a group can give a pod.
        self.named_volumes: list[Mount] = []
        # A folder, and which of its subfolders is mounted where.
        self._shares: list[tuple[SharedFolder, Mount]] = []
        # Whether it is a job whose output stays in the cluster.
        self.leaves_a_model = False
        self._jobs_models = jobs_models
        self._own_model: SharedFolder | None = None
        # None until it has been started.
        self.manifest: PodManifest | None = None

    @property
    def software_id(self) -> str:
        return self.image.name

    @property
    def least_pause(self) -> float:
        """A pause that grows with the run's pods, since each look is a call to the cluster."""
        pods = len(self._cluster.watch.states())
        return min(0.1 * max(pods, 1), 2.0)

    @property
    def creation_timeout(self) -> float:
        # A short limit on loading is not meant for a pull.
        return max(self.load_timeout, self._cluster.settings.load_timeout)

    def exact_software_id(self) -> str:
        try:
            return self._look_into_image().id
        except Failure as failure:
            problem = f"a pod of {self.image.name} {failure}: {failure.evidence}"
            raise EngineError(problem, failure.remedy) from None

    def _list_packages(self) -> dict[str, str]:
        contents = self._look_into_image()
        if contents.problem:
            raise EngineError(contents.problem)
        return contents.packages

    def inherited(self) -> Mapping[str, str]:
        return self._look_into_image().env

    def folder(self) -> str:
        return self.workdir or self._look_into_image().workdir

    def _look_into_image(self) -> Contents:
        """Find what is in the image, and complete `image` with it.

        A `Failure` is raised once. It ends the launch, whose diagnostics then ask again.
        """
        if self._contents is None:
            try:
                found = self._look()
            except Failure as failure:
                self._contents = Contents(self.image.name, problem=failure.evidence)
                raise
            self._contents = found
            self.image = dataclasses.replace(
                self.image, id=found.id, env=found.env, workdir=found.workdir
            )
        return self._contents

    def add_volume(self, source: str, target: str) -> None:
        """Have a volume copied in, unless one of the template takes its place."""
        path = target.partition(":")[0]
        template = self._cluster.template
        if template.mounts_at(path):
            return
        if template.mounts(path):
            raise InputError(
                f"the volume at {path} would lie inside a volume of --neuron-kube-template; give "
                f"it another target, or mount a volume at exactly {path} in the template"
            )
        super().add_volume(source, target)
        if not source.startswith((EMPTY_VOLUME, NAMED_VOLUME)):
            self._copies.add(Path(source), path)

    def _add_empty_volume(self, target: str) -> None:
        super()._add_empty_volume(target)
        self._copies.add_folder(target)

    def _add_named_volume(self, name: str, target: str, read_only: bool) -> None:
        self.named_volumes.append(Mount(name, target, read_only))
        self.volumes.append(Mount("", target, read_only))

    def refuse_named_volumes(self) -> None:
        """Raise for any that no group has taken for its own."""
        for volume in self.named_volumes:
            raise InputError(
                f"a pod can't have Docker's volume {volume.source}; mount a volume at "
                f"{volume.target} in --neuron-kube-template"
            )

    def share(self, folder: SharedFolder, subfolder: str, target: str, read_only: bool) -> None:
        folder.subfolders.add(subfolder)
        self._shares.append((folder, Mount(subfolder, target, read_only)))

    def place_file(self, path: str, text: str) -> None:
        self._copies.add_file(path, text.encode())

    def on_host(self, path: str) -> Path | None:
        if self._cluster.template.mounts(path):
            return None
        return super().on_host(path)

    def mount(self, source: Path, target: str, read_only: bool = True) -> str:
        if source == self.output:
            self.output_in_the_pod = target
        elif source in self._jobs_models:
            self._own_model = self._jobs_models.pop(source)
            self.share(self._own_model, _OUT, target, read_only)
        else:
            self._copies.add(source, target)
        return target

    def leave_output_for_a_server(self, progress: Callable[[str], None]) -> None:
        """Have it write to the template's volume, since a model is too large to copy."""
        assert self.output
        assert self.output_in_the_pod
        folder = SharedFolder(self._cluster, "a job's model")
        self._own_model = folder
        self.share(folder, _OUT, self.output_in_the_pod, read_only=False)
        self.leaves_a_model = True
        folder.begin(self.image.name, self.devices.pool)
        folder.make(self.creation_timeout, progress)

    def hand_on_model(self) -> None:
        """After a job's good end: keep what it wrote, for the server that will mount it."""
        if self.leaves_a_model and self._own_model and self.output and any(self.output.iterdir()):
            self._jobs_models[self.output] = self._own_model
            self._own_model = None

    def discard(self) -> None:
        """Remove a server's model, which no other is given, or what a failed job wrote of one."""
        if self._own_model:
            self._own_model.remove()

    def pin(self, variable: str = CORES_VARIABLE, cores: int | None = None) -> None:
        """Leave pinning to the cluster, which a variable of the pod's own would override."""
        if not self._cluster.driver.is_pinned_by_the_cluster:
            super().pin(variable, cores)
            return
        self.pinned_cores = cores
        self.env |= dict.fromkeys(_SET_BY_THE_CLUSTER)
        if not self.devices.request:
            return
        self.env |= self.devices.variables
        if variable != CORES_VARIABLE:
            self._takes_a_list_of_cores = False
            self._take_whole_devices()
            self.env[variable] = format_ids(self.devices.cores_seen[:cores])

    def avoid_a_list_of_cores(self) -> None:
        """Ask for whole devices if the cores fill them: the device plugin then writes no list."""
        if len(self.devices.cores_seen) % self.devices.pool.cores_per_device == 0:
            self.devices = self.devices.on_whole_devices()

    def _take_whole_devices(self) -> None:
        """Ask for devices, for a server that refuses the variable that comes with single cores."""
        cores = len(self.devices.cores_seen)
        pool = self.devices.pool
        if pool.mechanism.gives_single_cores and cores % pool.cores_per_device:
            raise InputError(
                f"this server refuses the {CORES_VARIABLE} that the device plugin sets for "
                f"{count(cores, 'core')}; give it whole devices, as in devices=1"
            )
        self.devices = self.devices.on_whole_devices()

    def check(self) -> None:
        self.build(lambda text: text)

    def build(self, redact: Callable[[str], str]) -> PodManifest:
        """Make the pod's manifest. Whatever `redact` would mask goes into the Secret."""
        options.check(self.engine_options)
        manifest = PodManifest(self._cluster, SERVER, self.image.name, self.devices.pool)
        if self.workdir:
            manifest.container["workingDir"] = self.workdir
        if self.main_process:
            ask = {"exec": {"command": ["sh", "-c", scripts.ASK_TO_STOP, "sh", self.main_process]}}
            manifest.container.setdefault("lifecycle", {}).setdefault("preStop", ask)
        if "PYTEST_NEURON_WORKER_RANGES" in self.env:
            manifest.set_variable("PYTEST_NEURON_RANGES_ARE_POSITIONS", "1")
        self._add_variables(manifest, redact)
        self._add_cores(manifest, redact)
        self._add_command(manifest, redact)
        self._add_files(manifest)
        options.apply(self.engine_options, manifest, redact)
        return manifest

    def _add_cores(self, manifest: PodManifest, redact: Callable[[str], str]) -> None:
        share = self.devices
        if share.request is None:
            manifest.hide_devices()
            return
        manifest.ask_for(share.request)
        manifest.pod["metadata"]["annotations"] |= {
            deadlock.FAMILY: share.family,
            deadlock.TAKER: redact(share.taker),
            deadlock.POOL: share.pool.key,
            deadlock.CORES: str(share.pool.cores_in(share.request)),
            deadlock.AMOUNT: str(share.request.amount),
        }
        if share.has_spare_cores:
            manifest.set_variable(CORES_USED_VARIABLE, str(len(share.cores_seen)))
            if self._takes_a_list_of_cores:
                manifest.set_variable(CORES_VARIABLE, format_ids(share.cores_seen))

    def _add_variables(self, manifest: PodManifest, redact: Callable[[str], str]) -> None:
        for name, value in self.env.items():
            if value is not None:
                is_known_secret = is_secret(name) or isinstance(value, SecretText)
                manifest.set_variable(name, value, is_known_secret or redact(value) != value)
                continue
            manifest.unset_variable(name)
            if name not in _SET_BY_THE_CLUSTER and name in self.inherited():
                raise InputError(f"a pod can't remove its image's {name}; give it another value")

    def _add_command(self, manifest: PodManifest, redact: Callable[[str], str]) -> None:
        def written(word: str) -> str:
            if redact(word) == word:
                return literal(word)
            name = f"PYTEST_NEURON_SECRET_{len(manifest.secret)}"
            manifest.set_variable(name, word, is_secret=True)
            return f"$({name})"

        entrypoint = options.entrypoint_of(self.engine_options)
        if entrypoint is None and not self.keep_entrypoint:
            entrypoint = []
        manifest.container["args"] = [
            written(word) for word in (*(entrypoint or ()), *self.command)
        ]
        if entrypoint is not None:
            script = scripts.RUN_AND_LINGER if self.output_in_the_pod else scripts.RUN
            manifest.container["command"] = ["sh", "-c", literal(script), "sh"]

    def _add_files(self, manifest: PodManifest) -> None:
        if not (self._cluster.template.mounts("/dev/shm") or self.in_volume("/dev/shm")):
            memory = options.shared_memory(self.engine_options)
            manifest.mount(manifest.add_volume(emptyDir=memory), "/dev/shm")
        if self.output_in_the_pod and not self.leaves_a_model:
            manifest.mount(manifest.add_volume(emptyDir={}), self.output_in_the_pod)
        for folder, mount in self._shares:
            folder.mount(manifest, mount.source, mount.target, mount.read_only)
        self._copies.add_folder(self.workspace)
        for name, text in self.files.items():
            self._copies.add_file(f"{self.workspace}/{name}", text.encode())
        self._copies.put_into(manifest)

    def as_script(self) -> str:
        """The same pod, with no owner."""
        if self.manifest is None:
            return "# No pod was made."
        pod = self.manifest.pod
        metadata = {"generateName": "neuron-by-hand-"}
        connection = self._cluster.connection
        kubectl = ["kubectl", "--context", connection.context, "-n", connection.namespace]
        lines = ["# Nothing removes this pod."]
        if self.manifest.secret:
            lines.append(
                f"# Its tokens and files were in Secret {self.manifest.name}, which went with the "
                "run. Make that again first."
            )
        if self.output_in_the_pod:
            lines.append(f"# It stays until you make {self.workspace}/fetched in it.")
        lines.append(f"{shlex.join(kubectl)} create -f - <<'END OF THE POD'")
        documents = [*self.manifest.objects.values(), {**pod, "metadata": metadata}]
        lines += [yaml.safe_dump_all(documents).rstrip(), "END OF THE POD"]
        return "\n".join(lines)


def share_of(devices: Devices) -> Share:
    """The devices as a share of the cluster. What has no cores may run on any node."""
    if isinstance(devices, Share):
        return devices
    return Share(**vars(devices))
