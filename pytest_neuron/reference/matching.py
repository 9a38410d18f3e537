"""Judges a server by a reference, or writes the reference from it."""

from __future__ import annotations

import os
from pathlib import Path

from pytest_neuron.core.events import NotJudged, Remarked
from pytest_neuron.errors import InputError, NoEvidence, NotOffered, hide_expected
from pytest_neuron.gate.accuracy import compare_recordings
from pytest_neuron.gate.result import Caution, Doubt, Finding
from pytest_neuron.probes.model_client import NO_TEXT_API
from pytest_neuron.probes.prompts import DEFAULT_PROMPTS
from pytest_neuron.probes.replies.names import is_one_of, repository_of
from pytest_neuron.reference import file
from pytest_neuron.reference.file import UPDATE, Answer, Reference
from pytest_neuron.serving.recording import Questions, generation_record, name_of
from pytest_neuron.serving.server import Server
from pytest_neuron.util.files import printable

__tracebackhide__ = hide_expected

_STAND_IN = "pytest-neuron-stand-in"
_MOST_SHOWN = 4
# Each vector is judged alone, and takes far more room than an answer.
_TEXTS_TO_EMBED = DEFAULT_PROMPTS[::4]


def assert_matches(server: Server, path: Path, questions: Questions, model: str | None) -> None:
    """`model` names the server's model, in place of its spec."""
    server._await_alive()
    if server._kind.model_client.api is None:
        raise InputError(NO_TEXT_API)
    model = server._log.redact(_model_of(server, model))
    if server._supervisor.context.settings.update_references:
        _update(server, path, questions, model)
        return
    if not os.path.exists(path):
        raise NoEvidence(f"there is no reference {path}. To write it, {UPDATE}")
    stored = file.load(path)
    _check_fit(server, path, stored, model)
    seen = _record(server, questions, model)
    _check_questions(path, stored, seen)
    _judge(server, path, stored, seen)


def _model_of(server: Server, given: str | None) -> str:
    """Names the model as another machine would too: by its id, or else by its folder alone."""
    model = given
    if given is None:
        model = getattr(server._supervisor.spec, "model", None) or server._kind.served
        model = model or server.model
    if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
        raise InputError(
            f"nothing names the model of {server._name} for its reference; "
            'name it, as in assert_matches(path, model="org/name")'
        )
    name = os.fspath(model).strip()
    if not (os.path.isabs(name) or name.startswith((".", "~")) or os.path.isdir(name)):
        return name
    repository = repository_of(os.path.abspath(name))
    if os.path.isabs(repository):
        return Path(name).resolve().name
    return repository


def _is_stand_in(server: Server) -> bool:
    """Asks each member, since a stand-in may be attached to, or stand behind a router."""
    try:
        replies = [one.get("/health") for one in server._servers() if one._kind.port]
    except NotOffered:
        return False
    return any(reply.headers.get("Server", "").startswith(_STAND_IN) for reply in replies)


def _maker_of(server: Server) -> str:
    """Names what answers, so that an update never mixes a GPU's answers with Neuron's."""
    software = server._kind.launch.image_name or server.spec.kind
    if server._kind.is_on_gpus and not server.spec.url:
        return f"{software} on NVIDIA GPUs"
    return software


def _record(server: Server, questions: Questions, model: str) -> Reference:
    redact = server._log.redact
    reference = Reference(model, redact(_maker_of(server)), _is_stand_in(server))
    # A repeat would add no evidence.
    prompts = {name_of(prompt, redact): prompt for prompt in questions.prompts}

    def record_answers() -> None:
        asked = Questions(list(prompts.values()), questions.max_tokens)
        for name, answer in zip(prompts, server._recorder.answers(asked), strict=True):
            generation = generation_record(answer, questions.max_tokens, redact)
            reference.answers[name] = Answer.of(redact(answer.text), generation)

    def record_embeddings() -> None:
        texts = [str(text) for text in prompts.values()]
        if questions.prompts is DEFAULT_PROMPTS:
            texts = list(_TEXTS_TO_EMBED)
        for text, vector in zip(texts, server._recorder.embeddings(texts), strict=True):
            reference.embeddings[redact(text)] = file.rounded(vector)

    client = server._kind.model_client
    with server._noting_errors():
        client.text_or_embeddings(questions.prompts[0], record_answers, record_embeddings)
    return reference


def _update(server: Server, path: Path, questions: Questions, model: str) -> None:
    seen = _record(server, questions, model)
    if not seen.embeddings and not any(answer.text.strip() for answer in seen.answers.values()):
        raise NoEvidence(
            f"{server._name} answered every prompt with nothing, which is no reference"
        )
    # The file must not name one model and hold the answers of another.
    server.assert_loaded()
    # Other workers may be writing their own questions to the same file.
    with file.held(path):
        if os.path.exists(path):
            # This refuses a file that is no reference, which must not be lost.
            stored = file.load(path)
            _check_replaceable(server, path, stored, seen)
            seen = stored.updated_with(seen)
        file.save(path, seen)
    source = "a stand-in" if seen.stand_in else server._name
    server._emit(Remarked(f"wrote the reference {path}, from {source}"))
    server._emit(NotJudged(f"{server._name}: whether it matches {path.name}, which it wrote"))


def _check_replaceable(server: Server, path: Path, stored: Reference, seen: Reference) -> None:
    if seen.stand_in and not stored.stand_in:
        raise InputError(
            f"{path} was made by a real server, and {server._name} is a stand-in. "
            "Update it without --neuron-sim, or delete it first"
        )
    if not is_one_of(stored.model, [seen.model]):
        raise InputError(
            f"{path} is a reference for {stored.model!r}, and {server._name} serves "
            f"{seen.model!r}. Give each model its own file, or delete this one first"
        )


def _check_fit(server: Server, path: Path, stored: Reference, model: str) -> None:
    if not is_one_of(stored.model, [model]):
        raise InputError(
            f"{path} is a reference for {stored.model!r}, and {server._name} serves {model!r}. "
            f"Give each model its own file. If they are one model, add model={stored.model!r}"
        )
    is_stand_in = _is_stand_in(server)
    if stored.stand_in and not is_stand_in:
        raise NoEvidence(
            f"{path} was made by the simulator's stand-in, so it can't judge a real server. "
            f"To replace it, {UPDATE}"
        )
    if is_stand_in and not stored.stand_in:
        raise NoEvidence(
            f"{server._name} is the simulator's stand-in, which has no model, so {path} can't "
            "judge it. To skip this test on the simulator, add @pytest.mark.neuron(real=True)"
        )


def _check_questions(path: Path, stored: Reference, seen: Reference) -> None:
    """The rules judge only what both have, and a pass must cover all that was asked."""
    lacking = [f"embedding of {text[:60]!r}" for text in seen.embeddings.keys() - stored.embeddings]
    for name, answer in seen.answers.items():
        was = stored.answers.get(name)
        if was is None:
            lacking.append(f"answer to {name[:60]!r}")
        elif was.max_tokens != answer.max_tokens:
            lacking.append(
                f"answer to {name[:60]!r} with max_tokens={answer.max_tokens}, but one with "
                f"{was.max_tokens}, and each length needs a file of its own"
            )
    if lacking:
        raise NoEvidence(f"{path} has no {min(lacking)}. If the test has changed, {UPDATE}")


def _judge(server: Server, path: Path, stored: Reference, seen: Reference) -> None:
    remarks = list(compare_recordings(stored.recordings(), seen.recordings()))
    findings = [f"\n  {one.detail}" for one in remarks if isinstance(one, Finding)]
    if findings:
        shown = "".join(findings[:_MOST_SHOWN])
        if len(findings) > _MOST_SHOWN:
            shown += f"\n  and {len(findings) - _MOST_SHOWN} more"
        baseline = f"{path} (the baseline, made by {stored.made_by})"
        raise AssertionError(printable(f"{server._name} does not match {baseline}:{shown}"))
    for remark in remarks:
        if isinstance(remark, Doubt):
            raise NoEvidence(f"{path} can't judge {server._name}: {remark.text}")
        if isinstance(remark, Caution):
            server._emit(Remarked(f"{server._name} matches {path.name}, but {remark.text}"))
