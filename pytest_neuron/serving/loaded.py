"""The evidence that a server is loaded: it is ready, it answers, and the answer is its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pytest_neuron.core.readiness import Failure, Obstacle
from pytest_neuron.errors import NoEvidence, RequestError, ServerDied, hide_expected
from pytest_neuron.serving.history import Wrong
from pytest_neuron.serving.request_errors import noting_errors
from pytest_neuron.serving.supervisor import Supervisor
from pytest_neuron.util.files import printable
from pytest_neuron.util.waiting import backoff

__tracebackhide__ = hide_expected


def assert_loaded(
    supervisor: Supervisor,
    show: Callable[[Wrong], None],
    path: str | None,
    request: Mapping[str, Any],
) -> None:
    """For a server that has become ready. `path` and `request` replace the usual request."""
    _assert_loaded(supervisor, show, lambda: _why_no_answer(supervisor, show, path, request))


def assert_loaded_unasked(supervisor: Supervisor, show: Callable[[Wrong], None]) -> None:
    """For a member of a group whose answer can come only through the entry."""
    _assert_loaded(supervisor, show, lambda: None)


def _assert_loaded(
    supervisor: Supervisor, show: Callable[[Wrong], None], why_no_answer: Callable[[], str | None]
) -> None:
    try:
        why = _why_not_ready(supervisor)
        why = why or why_no_answer()
        why = why or _why_a_stranger(supervisor)
        why = why or _why_another_model(supervisor, show)
    except NoEvidence as error:
        assert_alive(supervisor, show)
        raise NoEvidence(f"nothing shows that {supervisor.name} is loaded: {error}") from None
    assert_alive(supervisor, show)
    if not supervisor.status.is_running:
        why = "it was stopped"
    if why:
        raise _not_loaded(supervisor, f"is not loaded: {why}")


def assert_alive(supervisor: Supervisor, show: Callable[[Wrong], None]) -> None:
    """Raise the news of its death, if it has died. One that was stopped has not."""
    if supervisor.has_failed():
        show(Wrong.DEATH)
        raise ServerDied(supervisor.diagnostics.explain())


def _not_loaded(supervisor: Supervisor, text: str) -> AssertionError:
    context = supervisor.context
    message = f"{context.name} {text}"
    for name, fact in context.launch.facts.items():
        message += f"\n  {name}: " + fact.replace("\n", "\n    ")
    return AssertionError(printable(context.log.redact(message)))


def _why_not_ready(supervisor: Supervisor) -> str | None:
    """Waits for workers that are being restarted."""
    context = supervisor.context
    why = None
    for _ in backoff(context.launch.load_timeout, 0.05, 0.5):
        if supervisor.has_failed() or not supervisor.status.is_running:
            return "it has ended"
        try:
            not_ready = context.kind.ready()
        except Failure as failure:
            text = ": ".join(filter(None, (str(failure), failure.evidence)))
            raise _not_loaded(supervisor, text) from None
        if not_ready is None:
            return None
        why = not_ready.text
        if not_ready.obstacle is Obstacle.UNSEEN:
            raise NoEvidence(why)
        if not_ready.obstacle is not Obstacle.WORKERS_MISSING:
            break
        supervisor.reporter.progress(f"{context.name}: {why}")
    return why


def _why_no_answer(
    supervisor: Supervisor,
    show: Callable[[Wrong], None],
    path: str | None,
    request: Mapping[str, Any],
) -> str | None:
    needs_a_peer = supervisor.kind.why_it_needs_a_peer()
    if needs_a_peer and not path and request.keys() <= {"timeout"}:
        raise NoEvidence(f"{needs_a_peer}, and can't answer alone. Ask through its group's proxy")
    try:
        with noting_errors(supervisor, show):
            supervisor.kind.model_client.require_answer(path, request)
    except RequestError as error:
        return str(error)
    return None


def _why_a_stranger(supervisor: Supervisor) -> str | None:
    """Whether the answers came from another process."""
    kind = supervisor.kind
    if not kind.port:
        return None
    listens_alone = kind.access.workload.listens_alone(kind.port)
    if listens_alone is None:
        raise NoEvidence(f"/proc doesn't show which process listens on port {kind.port}")
    if not listens_alone:
        return f"a process that the plugin did not start listens on port {kind.port}"
    return None


def _why_another_model(supervisor: Supervisor, show: Callable[[Wrong], None]) -> str | None:
    if not supervisor.kind.port:
        return None
    other = supervisor.diagnostics.other_model()
    if other:
        show(Wrong.MODEL)
    return other
