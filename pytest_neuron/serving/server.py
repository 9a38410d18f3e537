"""A running server, as a test sees it."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from pytest_neuron.core.devices import Devices
from pytest_neuron.core.events import OutputRecorded, VectorRecorded
from pytest_neuron.diagnosis.scanner import Diagnosis
from pytest_neuron.errors import InputError, NeuronError, NoEvidence, hide_expected
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.probes.chats import Chat, Messages
from pytest_neuron.probes.generation import Completion
from pytest_neuron.serving import loaded, recording
from pytest_neuron.serving.benchmarking.pace import Pace
from pytest_neuron.serving.benchmarking.runner import run_benchmark
from pytest_neuron.serving.benchmarking.timings import Benchmark
from pytest_neuron.serving.benchmarking.traffic import Load
from pytest_neuron.serving.history import StartEnded, StopAsked, Wrong
from pytest_neuron.serving.lease import Lease, assert_free
from pytest_neuron.serving.request_errors import noting_errors
from pytest_neuron.serving.status import ServerState
from pytest_neuron.serving.supervisor import GRACE, Supervisor
from pytest_neuron.util.files import printable

if TYPE_CHECKING:
    import requests

__tracebackhide__ = hide_expected


class LoadError(NeuronError):
    """A server failed to start. `diagnosis` says why, and `server` still has its log."""

    def __init__(
        self, message: str, server: Server, diagnosis: Diagnosis, member: str | None = None
    ) -> None:
        super().__init__(message)
        self.server = server
        self.diagnosis = diagnosis
        # Of a group, the first member that failed.
        self.member = member


class Server:
    """Made by the `neuron_server` and `neuron_launch` fixtures."""

    def __init__(self, supervisor: Supervisor) -> None:
        context = supervisor.context
        self._supervisor = supervisor
        self._status = supervisor.status
        self._diagnostics = supervisor.diagnostics
        self._emit = supervisor.reporter.emit
        self._name = context.name
        self._kind = context.kind
        self._log = context.log
        self._recorder = recording.Recorder(context.kind.model_client)
        self._is_the_tests = True

    def _lend_to_evidence(self) -> None:
        """Give evidence functions a view of their own, since no test hears of their errors."""
        view = copy.copy(self)
        view._is_the_tests = False
        self._kind.access.server = view

    def _show(self, wrong: Wrong) -> None:
        """Note that the caller is being told of this."""
        if self._is_the_tests:
            self._supervisor.history.show(wrong)

    def _noting_errors(self) -> AbstractContextManager[None]:
        return noting_errors(self._supervisor, self._show)

    @property
    def _devices(self) -> Devices:
        """A pod's are known only once it runs."""
        return self._supervisor.portion.on_the_host

    def __repr__(self) -> str:
        return f"<Server {self._name} on {self._devices}>"

    def __enter__(self) -> Server:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        # After Ctrl-C, the end of the session stops everything with less ceremony.
        if kind is not KeyboardInterrupt:
            self._leave()

    def _leave(self) -> None:
        self._supervisor.stop()

    def __getitem__(self, name: str) -> Server:
        """A group's member."""
        raise InputError(f"{self._name} is no group, so it has no member {name!r}")

    def _servers(self) -> Sequence[Server]:
        """Itself; or of a group, the members that are not jobs."""
        return [self]

    # What it is.

    @property
    def spec(self) -> Spec:
        """The spec as it was launched, with the image that it got."""
        spec = copy.copy(self._supervisor.spec)
        spec._set("image", self._kind.launch.image_name or spec.image)
        return spec

    @property
    def lease(self) -> Lease:
        devices = self._devices
        return Lease(devices, devices.pinning(), self.assert_cores_released)

    @property
    def url(self) -> str:
        self._await_port()
        return self._kind.client.url

    @property
    def urls(self) -> Mapping[str, str]:
        """The address of each port that the spec names in `ports`."""
        self._await_address()
        urls = {}
        for name, port in self._kind.launch.named_ports.items():
            urls[name] = self._kind.access.workload.endpoint(port).url
        return urls

    @property
    def management_url(self) -> str:
        """The address of TorchServe's management API."""
        if self._kind.management is None:
            raise InputError(f"{self._name} has no management API; use server.url")
        self._await_address()
        return self._kind.management.url

    @property
    def model(self) -> str | None:
        """The name that it serves the model under."""
        return self._kind.model

    @property
    def flavor(self) -> str | None:
        return self._kind.flavor

    @property
    def load_seconds(self) -> float | None:
        """From its start to readiness; None until then."""
        return self._status.load_seconds

    @property
    def exit_code(self) -> int | None:
        """None while it runs. A signal gives 128 plus its number."""
        exit = self._status.exit
        if exit is None or exit.code is None:
            return None
        if self._supervisor.has_failed():
            self._show(Wrong.DEATH)
        return exit.code

    @property
    def selected(self) -> Mapping[str, Any]:
        self._await_alive()
        return self._diagnostics.selected

    # Its log.

    @property
    def logs(self) -> str:
        return self._log.text()

    def wait_for_log(self, pattern: str | re.Pattern[str], timeout: float = 60) -> re.Match[str]:
        """The first match of a regular expression in the log, past or to come."""
        compiled = compile_pattern(pattern)

        def failed_to_load() -> bool:
            return self._status.failure is not None and not self._status.has_loaded

        with self._log.awaited():
            found = self._log.wait_for(compiled, timeout, failed_to_load)
        if found:
            return found
        if failed_to_load():
            self._await_ready()
        self._log.check_whole()
        when = f"within {timeout:g} s"
        if not self._status.is_running:
            when = "before it ended"
        tail = printable("".join(f"\n  {line[:300]}" for line in self._log.tail(5)))
        raise AssertionError(
            f"{self._name} did not log {compiled.pattern!r} {when}.{self._what_the_log_lacks()} "
            f"Its log ends:{tail}"
        )

    def _what_the_log_lacks(self) -> str:
        if self._log.inherited_size:
            return " It was reused, and only its start and this run's lines count."
        return ""

    # Requests.

    def get(self, path: str, **options: Any) -> requests.Response:
        """Options go to `requests`. The response is returned whatever its status."""
        return self._request("GET", path, options)

    def post(self, path: str, data: Any = None, **options: Any) -> requests.Response:
        return self._request("POST", path, {"data": data, **options})

    def _request(self, method: str, path: str, options: dict[str, Any]) -> requests.Response:
        self._await_port()
        with self._noting_errors():
            return self._kind.client.request(method, path, **options)

    def generate(self, prompt: str, max_tokens: int = 16, **params: Any) -> Completion:
        """Greedy, unless `params` (in the server's own words) say otherwise."""
        self._await_ready()
        with self._noting_errors():
            return self._kind.model_client.complete(prompt, max_tokens, params)

    def chat(self, messages: Messages, max_tokens: int = 16, **params: Any) -> Completion:
        """Answers a conversation, as `generate` does a prompt. A string is one user's message."""
        chat = Chat.of(messages)
        self._await_ready()
        with self._noting_errors():
            return self._kind.model_client.complete(chat, max_tokens, params)

    def embed(self, texts: Iterable[str], **params: Any) -> list[list[float]]:
        """Gets each text's embedding, all in one request."""
        texts = recording.listed_texts(texts, least=1, noun="texts")
        self._await_ready()
        with self._noting_errors():
            return self._kind.model_client.embed(texts, params).vectors

    def prompt_of(self, tokens: int) -> str:
        """Makes up a prompt of exactly so many tokens, as this server counts them."""
        self._await_ready()
        with self._noting_errors():
            return self._kind.model_client.filler.text(tokens)

    def measure_batch_size(self, **request: Any) -> int:
        """The largest batch that it forms under load. A larger compiled shape can't be seen so."""
        self._await_ready()
        with self._noting_errors():
            return self._kind.measure_batch_size(**request)[0]

    # What the gate compares.

    def benchmark(
        self,
        prompt: str | None = None,
        max_tokens: int = 32,
        *,
        messages: Messages | None = None,
        prompts: Iterable[Messages] | None = None,
        input_tokens: int | None = None,
        shared_prefix: bool = False,
        requests: int | None = None,
        seconds: float | None = None,
        concurrency: int | None = None,
        rate: float | None = None,
        warmup: int = 2,
        name: str = "default",
        path: str | None = None,
        extra: Mapping[str, Any] | None = None,
        **request: Any,
    ) -> Benchmark:
        """Times requests, and keeps that for the gate. See `docs/guides/load.md`."""
        load = Load(
            prompt, messages, prompts, input_tokens, max_tokens, shared_prefix, path, extra, request
        )
        pace = Pace(requests, seconds, concurrency, rate, warmup)
        self._await_ready()
        with self._noting_errors():
            return run_benchmark(self._supervisor, name, load, pace)

    def record_outputs(
        self,
        prompts: Iterable[str] | None = None,
        max_tokens: int | None = None,
        *,
        messages: Iterable[Messages] | None = None,
    ) -> list[str]:
        """Gets greedy answers, and keeps them for the gate. See `docs/reference/gate-rules.md`.

        By default it sends 32 built-in prompts for 32 tokens each. Given prompts get 16 tokens.
        """
        questions = recording.Questions.of(prompts, max_tokens, messages)
        self._await_ready()
        with self._noting_errors():
            answers = self._recorder.answers(questions)
        redact = self._log.redact
        spec_id = str(self._supervisor.spec)
        for prompt, answer in zip(questions.prompts, answers, strict=True):
            generation = recording.generation_record(answer, questions.max_tokens, redact, spec_id)
            name = recording.name_of(prompt, redact)
            self._emit(OutputRecorded(name, redact(answer.text), generation))
        return [answer.text for answer in answers]

    def record_embeddings(self, texts: Iterable[str]) -> list[list[float]]:
        """Gets each text's embedding, and keeps them for the gate."""
        texts = recording.listed_texts(texts, least=1, noun="texts")
        self._await_ready()
        with self._noting_errors():
            vectors = self._recorder.embeddings(texts)
        for text, vector in zip(texts, vectors, strict=True):
            self._keep_vector(text, vector)
        return vectors

    def record_values(self, name: str, numbers: Iterable[Any]) -> None:
        """Keeps a list of numbers for the gate, such as a classifier's logits."""
        self._keep_vector(name, recording.flat_values(name, numbers))

    def _keep_vector(self, name: str, values: list[float]) -> None:
        self._emit(VectorRecorded(self._log.redact(name), recording.vector_record(values)))

    # Its end.

    def stop(self, timeout: float = GRACE, *, wait: bool = True) -> None:
        """Ask it to stop, kill it after `timeout`, and wait for its cores.

        Without `wait` this only begins the stop. The release is still checked at teardown.
        """
        if self._kind.launch.url:
            raise InputError(f"{self._name} is attached: it is someone else's to stop")
        self._supervisor.history.add(StopAsked())
        if wait:
            self._supervisor.stop(timeout)
        else:
            self._supervisor.begin_stop(timeout)

    def kill(self) -> None:
        """SIGKILL, also during a load, then wait for its cores."""
        self.stop(0)

    # Assertions.

    def check(self, *names: str, exclusive: bool = False, **request: Any) -> None:
        """Runs these checks, or else all that apply. See `docs/guides/checks.md`."""
        from pytest_neuron.checks.suite import run_several

        run_several(self, names, exclusive, request)

    def assert_loaded(self, *, path: str | None = None, **request: Any) -> None:
        """After waiting if need be: this server gives a real answer from the spec's model, now.

        A request, such as `messages=...` or `json=...`, is sent in place of the usual one.
        """
        self._await_ready()
        loaded.assert_loaded(self._supervisor, self._show, path, request)

    def assert_batch_size(self, size: int) -> None:
        """The server's own evidence shows this batch size. An echo of the request is none."""
        self.assert_selected(batch_size=size)

    def assert_selected(self, **settings: Any) -> None:
        self._await_alive()
        try:
            self._diagnostics.selected.compare(settings, self._kind.asked())
        finally:
            self._assert_alive()

    def assert_batch_consistent(
        self,
        prompts: Iterable[str] | None = None,
        max_tokens: int = 16,
        tolerance: float | None = None,
        *,
        messages: Iterable[Messages] | None = None,
        **params: Any,
    ) -> None:
        """In a batch its answers or embeddings are as they are alone, within `tolerance`.

        For text that is the last share of an answer, and for embeddings the cosine distance.
        """
        asked = recording.prompts_or_chats(prompts, messages)
        if tolerance is not None and not 0 <= tolerance < 1:
            raise InputError(f"tolerance={tolerance!r} is not a share from 0 up to, but not, 1")
        self._await_alive()
        model = self._kind.model_client
        with self._noting_errors():
            model.assert_consistent(self._name, asked, max_tokens, tolerance, params)

    def assert_matches(
        self,
        path: str | os.PathLike[str],
        prompts: Iterable[str] | None = None,
        max_tokens: int | None = None,
        *,
        messages: Iterable[Messages] | None = None,
        model: str | None = None,
    ) -> None:
        """It answers, or embeds, as the reference in this file. See `docs/guides/references.md`."""
        from pytest_neuron.reference.matching import assert_matches

        questions = recording.Questions.of(prompts, max_tokens, messages)
        assert_matches(self, Path(path).expanduser().absolute(), questions, model)

    def assert_cores_in_use(self) -> None:
        """The driver shows this server on its leased cores and on no others."""
        self._await_alive()
        self._require_own_cores()
        context = self._supervisor.context
        if not self._status.is_running:
            raise AssertionError(f"{self._name} is not on {self._devices}: it has ended")
        placement = context.portion.observe(self._kind.access.workload, context.launch.pinned_cores)
        evidence = placement.explain(self._devices.accelerator)
        where = f"on {self._devices}, and only there:\n{evidence}"
        if placement.holds is None:
            raise NoEvidence(f"nothing shows whether {self._name} is {where}")
        if placement.on_its_cores.holds is False:
            self._show(Wrong.OFF_CORES)
        if placement.on_no_others.holds is False:
            self._show(Wrong.STRAYS)
        if not placement.holds:
            raise AssertionError(f"{self._name} is not {where}")

    def assert_cores_released(self) -> None:
        """It is gone, and the driver does not show its cores held."""
        self._require_own_cores()
        if self._status.state in (ServerState.STARTING, ServerState.READY):
            raise AssertionError(f"{self._name} still runs on {self._devices}; stop it first")
        assert_free(self._supervisor.stop(), self._name, self._devices, self._show)

    def _require_own_cores(self) -> None:
        if self._kind.launch.url:
            raise NoEvidence(f"{self._name} is attached, so its cores can't be seen from outside")

    # Waits.

    def _begin(self, wait: bool) -> None:
        """Without `wait`, only a server that could not be started at all raises."""
        self._lend_to_evidence()
        self._supervisor.start()
        if wait or (self._status.failure and self._status.workload is None):
            self._await_ready()

    def _await_port(self) -> None:
        self._await_address()
        if not self._kind.port:
            raise InputError(f"{self._name} has no port: write {{port}} in its command, or port=")

    def _await_address(self) -> None:
        if self._status.workload is None:
            self._await_ready()

    def _await_alive(self) -> None:
        self._await_ready()
        self._assert_alive()

    def _assert_alive(self) -> None:
        loaded.assert_alive(self._supervisor, self._show)

    def _await_ready(self) -> None:
        self._supervisor.wait_until_settled()
        if self._status.has_loaded:
            return
        if self._status.failure is None:
            raise AssertionError(f"{self._name} was stopped before it had loaded")
        # What is left of it must not go on compiling. Its cores are checked at teardown.
        self._supervisor.halt(grace=0)
        message = self._diagnostics.explain()
        self._supervisor.history.add(StartEnded())
        assert self._diagnostics.diagnosis
        raise LoadError(message, self, self._diagnostics.diagnosis)


def compile_pattern(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        return pattern
    try:
        return re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise InputError(
            f"{pattern!r} is not a regular expression ({error}); try re.escape"
        ) from None
