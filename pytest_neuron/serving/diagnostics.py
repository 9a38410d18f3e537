"""What is told of one server: to the test, to the summary and to the report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from pytest_neuron.core.events import ImageUsed, Reporter, ServerChanged, Whereabouts
from pytest_neuron.core.records import DiagnosisRecord, ImageRecord, ServerRecord
from pytest_neuron.diagnosis.scanner import Diagnosis, Scanner
from pytest_neuron.diagnosis.signatures import Signature
from pytest_neuron.diagnosis.versions import sdk_release
from pytest_neuron.errors import EngineError, NeuronError
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.attached import AttachedKind
from pytest_neuron.probes.evidence import Selected
from pytest_neuron.serving import failure
from pytest_neuron.serving.evidence import Evidence
from pytest_neuron.serving.history import Attached, History, OtherModel, Seen, Started
from pytest_neuron.serving.status import ServerContext, ServerState, Status
from pytest_neuron.util.ranges import name_ids

_SCRIPT_HEADER = "#!/bin/sh\n# Tokens are left out. Nothing leases these cores.\n"


class Diagnostics:
    """Reads a server's status, and never changes it."""

    def __init__(
        self,
        context: ServerContext,
        status: Status,
        signatures: Sequence[Signature],
        reporter: Reporter,
    ) -> None:
        self._context = context
        self._status = status
        self._reporter = reporter
        self._scanner = Scanner(signatures)
        context.log.listeners.append(lambda lines: self._scanner.feed(lines.encode()))
        kind = context.kind
        self.selected = Selected(context.name, kind.sources(), kind.caps, lambda: status.is_running)
        self._snapshot: failure.FailureSnapshot | None = None
        self._other_model: str | None = None
        self._log_is_wanted = context.settings.keeps_every_log
        self._evidence = Evidence(context, status)
        # These two are None until the failure has been explained.
        self.explanation: str | None = None
        self.diagnosis: Diagnosis | None = None
        self.history = History(context.name)
        if reporter.show_log:
            context.log.listeners.append(self._show_live)
        self.tell_whereabouts()

    # For people who watch.

    @property
    def label(self) -> str:
        """Its name, with the cores that tell it from its replicas."""
        context = self._context
        label = context.name
        if context.portion.devices.cores:
            label += f" on {context.portion.devices}"
        return context.log.redact(label)

    def _show_live(self, lines: str) -> None:
        show_log = self._reporter.show_log
        if show_log and not self._context.log.is_inheriting:
            show_log(self.label, lines)

    def tell_whereabouts(self) -> None:
        """Call when its state has changed, and when its workload has started."""
        log = self._context.log
        whereabouts = Whereabouts(
            id=self._context.launch.tag,
            label=self.label,
            state=self._status.state.name.lower(),
            log=None if log.unavailable else str(log.path),
            url=self._url(),
        )
        for watcher in self._reporter.watchers:
            watcher(whereabouts)

    def _url(self) -> str | None:
        kind = self._context.kind
        is_up = (
            self._status.state in (ServerState.STARTING, ServerState.READY)
            and self._status.is_running
        )
        if is_up and kind.port:
            with contextlib.suppress(NeuronError):
                return self._context.log.redact(kind.client.url)
        return None

    # Readings that only a running server can give.

    def note_model(self) -> None:
        if self._context.kind.served is not None:
            with contextlib.suppress(NeuronError):
                self.other_model()

    def other_model(self) -> str | None:
        """How the served model differs from the spec's. Raises `NoEvidence` if nothing tells."""
        other = self._context.kind.other_model()
        self._other_model = other
        if other:
            self.history.add_once(OtherModel(self._context.log.redact(other)))
        return other

    def note_hardware(self) -> None:
        """Add to its history where it has been seen so far."""
        context = self._context
        launch = context.launch
        if isinstance(context.kind, AttachedKind):
            self.history.add_once(Attached(context.kind.instance_types()))
            return
        devices = context.portion.devices
        pinned = devices.cores[: launch.pinned_cores]
        least_cores = 0
        if context.kind.is_accelerated(launch.known_packages or {}):
            # A server may leave cores idle, but not those that it was told to spread over.
            degree = flags.number(context.kind.asked().get("tensor_parallel")) or 1
            least_cores = min(degree, len(pinned))
        accelerator = devices.accelerator
        self.history.add_once(Started(name_ids(accelerator.core, pinned), least_cores, accelerator))
        self.history.add_once(Seen(context.portion.sighting))

    def take_last_readings(self) -> None:
        """The summary and the report show what was selected, whether or not a test asked."""
        with contextlib.suppress(NeuronError):
            self.selected.read_all()
            for hazard in self._context.kind.hazards(self.selected):
                self._reporter.warn(f"{self._context.name}: {hazard}")
        self.note_model()

    # Failure.

    def note_failure(self) -> failure.FailureSnapshot:
        """Call before a failed server is stopped."""
        if self._snapshot is None:
            self._snapshot = failure.take_snapshot(self._context, self._status, self._scanner)
            self._evidence.note_failed_server(self._snapshot)
        return self._snapshot

    def explain(self) -> str:
        """Why the server failed. This stops nothing."""
        if self.explanation is None:
            context = self._context
            snapshot = self.note_failure()
            self.diagnosis = failure.diagnose(snapshot, context, self._status)
            by_hand = self.save_script() if self._status.was_attempted else ""
            compiled_in = self._evidence.compiler_folder
            self.explanation = failure.describe(
                snapshot, self.diagnosis, context, self._status, by_hand, compiled_in
            )
            self.save_evidence()
            self.report()
        return self.explanation

    def save_script(self) -> str:
        """Write a script that starts the server by hand, and return the command for it."""
        # A stand-in goes with its run.
        is_stand_in = self._context.launch.has_stand_ins and self._context.kind.flavor
        if self._context.launch.url or is_stand_in:
            return ""
        log = self._context.log
        path = log.path.with_name("start.sh")
        with contextlib.suppress(OSError, EngineError):
            script = log.redact(self._context.launch.as_script())
            path.touch(mode=0o600)
            path.write_text(f"{_SCRIPT_HEADER}{script}\n")
            return f"sh {path}"
        return ""

    def keep_log(self) -> None:
        """A test that used the server failed, so its log is worth having."""
        self._evidence.note_failed_test()
        if not self._log_is_wanted:
            self._log_is_wanted = True
            self.report()
        self.save_evidence()

    def save_evidence(self) -> None:
        """Bring the files beside its log up to date, if that is kept."""
        if self.keeps_log:
            self._evidence.save_the_rest()

    @property
    def keeps_log(self) -> bool:
        release = self._context.portion.release
        has_leaked = release is not None and release.verdict == "held"
        is_wanted = self._log_is_wanted or has_leaked or self.explanation is not None
        return is_wanted and not self._context.log.unavailable

    # The summary and the report.

    @property
    def _took_cores(self) -> bool | None:
        took = self._context.portion.sighting.took_its_cores
        if took is False and (self._context.spec._is_job or not self._status.has_loaded):
            return None  # it may only have ended between two looks
        return took

    def report(self) -> None:
        """Emit all that is known now."""
        image = self._context.launch.image
        packages = self._context.launch.known_packages
        if image and packages is not None:
            sdk = sdk_release(image.name, packages)
            record = ImageRecord(
                name=image.name, id=image.id, sdk=sdk, packages=packages, other_packages={}
            )
            self._reporter.emit(ImageUsed(record))
        self._reporter.emit(ServerChanged(self.record()))

    def record(self) -> ServerRecord:
        """Its row in the report."""
        context = self._context
        status = self._status
        model = context.log.redact(str(context.kind.served)) if context.kind.served else None
        name = context.name
        if model and self._other_model:
            name = f"{context.spec.kind} {os.path.basename(model.rstrip('/'))}"
        selected = self.selected.known()
        cache = selected.pop("cache", None)
        release = None if context.launch.url else context.portion.release
        image = context.launch.image
        return ServerRecord(
            id=context.launch.tag,
            name=name,
            model=model,
            kind=context.spec.kind,
            flavor=context.kind.flavor,
            image=context.launch.image_name,
            image_id=image.id if image and image.id else None,
            host=None,
            cores=list(context.launch.devices.cores),
            asked=context.kind.asked(),
            cache=cache,
            started_before=context.cache.was_warm,
            selected=selected,
            caps=self.selected.binding_caps(),
            took_cores=self._took_cores,
            load_seconds=status.load_seconds,
            phases=context.phases.seconds(),
            exit_code=status.exit.code if status.exit else None,
            diagnosis=_record_of(self.diagnosis) if self.diagnosis else None,
            release=release.verdict if release else None,
            url=context.launch.url,
            reused=bool(context.launch.url),
            age_seconds=None,
            kept_as=None,
            log=str(context.log.path) if self.keeps_log else None,
        )


def _record_of(diagnosis: Diagnosis) -> DiagnosisRecord:
    return DiagnosisRecord(
        cause=diagnosis.cause,
        category=diagnosis.category,
        evidence=diagnosis.evidence,
        remedy=diagnosis.remedy,
    )
