"""Joins a spec's kind, the runtime and some cores into a launch that is ready to start."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_neuron.core import evidence_files
from pytest_neuron.core.allocator import Allocation, Portion, Tracker
from pytest_neuron.core.commons import Commons
from pytest_neuron.core.events import Reporter, SwapUsed, Warned
from pytest_neuron.core.launch import Image, Launch
from pytest_neuron.core.log import Log
from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.runtime import Runtime
from pytest_neuron.diagnosis.signatures import Signature
from pytest_neuron.errors import EngineError, hide_expected
from pytest_neuron.kinds import placeholders
from pytest_neuron.kinds.images import choose_image
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.serving.cache import CacheUse
from pytest_neuron.serving.diagnostics import Diagnostics
from pytest_neuron.serving.outputs import Outputs
from pytest_neuron.serving.phases import Phases
from pytest_neuron.serving.status import ServerContext, Status
from pytest_neuron.serving.supervisor import Supervisor
from pytest_neuron.settings import Settings
from pytest_neuron.util.frozen import thaw
from pytest_neuron.util.redaction import redact

__tracebackhide__ = hide_expected

# The only variables of this process that a container gets.
PASSED_ON = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# Anything else in there is the user's.
_IN_THE_CACHE_FOLDER = ("compile", "jobs", "models", "images", "volumes")

logger = logging.getLogger(__name__)


@dataclass
class Preparer:
    """Makes the supervisors of one process's servers."""

    runtime: Runtime[Any]
    # None for attached servers, which leave nothing for the watchdog to find.
    tracker: Tracker | None
    # The host's chip, which decides the default images.
    family: str
    settings: Settings
    cache_dir: Path
    # Where logs go unless the settings name a folder.
    default_log_dir: Path
    signatures: Sequence[Signature]
    reporter: Reporter
    outputs: Outputs
    _logs: list[tuple[Path, Diagnostics]] = field(default_factory=list)

    def pull(self, spec: Spec) -> Image | None:
        """Get the spec's images. Do this before leasing too: a pull takes minutes, and no cores."""
        image = None
        for part in spec._parts():
            name = choose_image(part, self.family, self.settings.image).name
            image = self.runtime.image(name, self.load_timeout_of(part), self.reporter.progress)
        return image

    def open_commons(self, tag: str) -> Commons:
        if self.tracker:
            self.tracker.declare_runtime(self.runtime.address)
        return self.runtime.commons(tag)

    def load_timeout_of(self, spec: Spec) -> float:
        return spec.load_timeout or self.settings.load_timeout

    def software_of(self, spec: Spec, allocation: Allocation) -> str:
        """An id of all that is installed where the spec would run."""
        tag = allocation.new_tag()
        launch: Launch = self.runtime.prepare(tag, self.pull(spec), allocation.devices)
        try:
            self._name_the_image(spec, launch)
            return launch.exact_software_id()
        finally:
            launch.discard()

    def own_paths(self) -> set[str]:
        """What the plugin itself writes, which may lie in a user's volume."""
        settings = self.settings
        caches = (self.cache_dir / name for name in _IN_THE_CACHE_FOLDER)
        paths = (*caches, settings.log_dir, settings.state_dir, settings.report)
        return {os.path.realpath(path) for path in paths if path}

    def prepare(
        self, spec: Spec, image: Image | None, portion: Portion, output: Path | None
    ) -> Supervisor:
        """Make a server's supervisor, and start nothing.

        `output` is the folder that a job writes, and its server then serves.
        """
        if self.tracker:
            self.tracker.declare_runtime(self.runtime.address)
        slug = re.sub(r"[^\w.-]+", "-", portion.holder)[:60]
        folder = (self.settings.log_dir or self.default_log_dir) / f"{slug}-{portion.tag[-20:]}"
        launch = self.runtime.prepare(portion.tag, image, portion.devices)
        try:
            supervisor = self._assemble(spec, launch, portion, folder, output)
        except BaseException:
            launch.discard()
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._logs.append((folder, supervisor.diagnostics))
        return supervisor

    def _assemble(
        self, spec: Spec, launch: Launch, portion: Portion, folder: Path, output: Path | None
    ) -> Supervisor:
        name = portion.holder
        spec._declare_secrets()
        log = Log(folder / evidence_files.LOG, redact)
        status = Status()
        launch.load_timeout = self.load_timeout_of(spec)
        kind_class = spec._kind_class
        if spec.url:
            kind_class = kind_class.for_url(spec.url)
            launch.image_if_started = choose_image(spec, self.family, self.settings.image).name
        else:
            self._name_the_image(spec, launch)
            self._apply_common_fields(spec, launch)
        if spec._is_job:
            launch.output = output
        resolved = spec._resolved(str(output) if output else None)
        kind = kind_class(resolved, launch, ServerAccess(name, log, lambda: status.workload))
        cache = CacheUse(self.cache_dir, resolved, launch, self._is_live)
        phases = Phases(kind.phase_marks, portion.history)
        context = ServerContext(
            spec, name, kind, launch, portion, log, cache, phases, self.settings
        )
        refusal = None
        if spec.url:
            kind.configure()
        else:
            refusal = self._configure(context)
        diagnostics = Diagnostics(context, status, self.signatures, self.reporter)
        timeout = self.settings.release_timeout
        supervisor = Supervisor(context, status, diagnostics, self.runtime, self.reporter, timeout)
        if refusal:
            supervisor.fail(refusal)
        return supervisor

    def _is_live(self, tag: str) -> bool:
        return self.tracker is None or self.tracker.is_live(tag)

    def _name_the_image(self, spec: Spec, launch: Launch) -> None:
        """Name the image that a stand-in plays, and note a swap. A host process uses none."""
        choice = choose_image(spec, self.family, self.settings.image)
        if launch.has_stand_ins and spec._kind_class.has_stand_in:
            launch.image_name = choice.name
        if launch.image_name and choice.swap:
            self.reporter.emit(SwapUsed(choice.swap))

    def _apply_common_fields(self, spec: Spec, launch: Launch) -> None:
        launch.engine_options = thaw(spec.docker)
        for source, target in spec.volumes.items():
            launch.add_volume(source, target)
        if spec.workdir:
            launch.workdir = launch.seen(os.fspath(spec.workdir))
        for name in PASSED_ON:
            if os.environ.get(name):
                launch.env[name] = os.environ[name]
        for name, value in spec.env.items():
            launch.env[name] = None if value is None else launch.seen(str(value))

    def _configure(self, context: ServerContext) -> Failure | None:
        """Have the kind fill in the launch. Returns why it can't start, if that is known."""
        kind = context.kind
        launch = context.launch
        try:
            placeholders.choose_named_ports(launch, context.spec.ports)
            kind.configure()
            placeholders.fill_in_named_ports(launch)
            placeholders.fill_in(launch, {placeholders.HOST: launch.listen_on})
            kind.use_key(context.spec.api_key)
            if kind.needs_packages or self.settings.report:
                with contextlib.suppress(EngineError):  # an image need not have a Python
                    launch.packages()
            packages = launch.known_packages or {}
            kind.check_chip(packages)
            launch.check()
        except Failure as refusal:
            return refusal
        finally:
            redact.add_env(launch.env)
        for doubt in kind.doubts(packages):
            text = redact(f"{context.name} may not start: {doubt}")
            self.reporter.emit(Warned(text, at_once=True))
        warning = context.cache.attach(kind.cache_variables())
        if warning:
            self.reporter.warn(warning)
        if kind.flavor:
            launch.use_stand_in(kind.flavor)
        logger.debug("%s: will run %s", context.name, redact(" ".join(launch.command)))
        return None

    def remove_unwanted_logs(self) -> None:
        """Remove all logs but those of failures, at the end of the run."""
        for folder, diagnostics in self._logs:
            if not diagnostics.keeps_log:
                shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.default_log_dir.rmdir()
