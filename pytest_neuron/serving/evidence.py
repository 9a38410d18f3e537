"""Saves, beside one server's log, what a bug report needs and a later process can't get."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from pytest_neuron.core import evidence_files
from pytest_neuron.errors import EngineError
from pytest_neuron.probes.journal import Journal
from pytest_neuron.serving import compiler_files
from pytest_neuron.serving.failure import FailureSnapshot
from pytest_neuron.serving.status import ServerContext, Status

_COMPILER_CAUSES = ("compiler-error", "cached-failed-compile")
# With no globbing, a key that was masked stays one word, and the same in the requests.
_SERVE_HEADER = "#!/bin/sh\n# Secrets are left out or masked. Nothing leases these cores.\nset -f\n"


class Evidence:
    """The compiler's files are saved in any run. The rest is only for a run with a report."""

    def __init__(self, context: ServerContext, status: Status) -> None:
        self._context = context
        self._status = status
        self._since = time.time()
        self._journal = Journal(context.log.redact)
        self._has_fresh_listing = False
        self._script = ""
        self.compiler_folder: Path | None = None
        if context.settings.report:
            context.kind.client.journal = self._journal

    def note_failed_server(self, snapshot: FailureSnapshot) -> None:
        """Call before its stop, which takes its files with it."""
        context = self._context
        workload = self._status.workload
        self._save_listing(fresh=True)
        if workload is None or self._status.is_halted or context.log.unavailable:
            return
        was_compiling = snapshot.phase == "compiling" or snapshot.from_log.cause in _COMPILER_CAUSES
        if was_compiling or compiler_files.has_failed_compile(context.log):
            self.compiler_folder = compiler_files.save(
                workload, context.launch, context.log, self._since
            )

    def note_failed_test(self) -> None:
        self._journal.note(evidence_files.AFTER_A_FAILURE)
        self._save_listing(fresh=True)

    def save_the_rest(self) -> None:
        """Call if its log is kept, and again when no more requests will come."""
        context = self._context
        if not context.settings.report:
            return
        self._save_listing(fresh=False)
        if self._status.was_attempted and not self._script:
            with contextlib.suppress(EngineError):
                self._script = context.launch.as_portable_script()
            if self._script:
                self._write(evidence_files.SERVE, f"{_SERVE_HEADER}{self._script}\n")
        url = context.launch.url or f"http://127.0.0.1:{context.kind.port}"
        self._write(
            evidence_files.REQUESTS, self._journal.as_script(url, context.launch.load_timeout)
        )

    def _save_listing(self, fresh: bool) -> None:
        """Only a failure pays for a call of `neuron-ls`, and only once."""
        if self._context.settings.report and not self._has_fresh_listing:
            self._has_fresh_listing = fresh
            self._write(evidence_files.NEURON_LS, self._context.portion.list_devices(fresh))

    def _write(self, name: str, text: str | None) -> None:
        log = self._context.log
        if text and not log.unavailable:
            with contextlib.suppress(OSError):
                data = log.redact(text).encode(errors="replace")
                evidence_files.write(log.path.with_name(name), data)
