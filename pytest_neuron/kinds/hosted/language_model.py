"""A server for a language model in a SageMaker endpoint, which its variables configure."""

from __future__ import annotations

import functools
import os
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.log import Log, line_of
from pytest_neuron.core.readiness import Failure
from pytest_neuron.errors import NoEvidence, hide_expected
from pytest_neuron.kinds.hosted.kind import HostedKind
from pytest_neuron.kinds.language_model import LanguageModelSpec
from pytest_neuron.kinds.models import is_same_model
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.evidence import SHAPE, Reading, Selected, Source, common_value
from pytest_neuron.probes.hosting import HostedModel, Hosting

__tracebackhide__ = hide_expected

_TIME_TO_LOG = 60.0
# Gives the lines of an instance's log that may hold evidence.
LinesOf = Callable[[Hosting, str], str]


class HostedLanguageModel(HostedKind[LanguageModelSpec]):
    """Reads the model in the hosted variables, and the shape in the log of each instance."""

    # Any of these may name the model, depending on the image.
    model_variables: ClassVar[tuple[str, ...]]
    # The lines that hold evidence have one of these.
    evidence_phrases: ClassVar[tuple[str, ...]]
    # The last line of a start has this.
    started_phrase: ClassVar[str]

    def __init__(self, spec: LanguageModelSpec, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        # Those in which all of the endpoint's models agree.
        self._variables: dict[str, str] = {}
        self._phrases = (*self.evidence_phrases, self.started_phrase)
        self._has_a_phrase = re.compile("|".join(map(re.escape, self._phrases)))
        # By instance: its lines with a phrase, as they were followed, and as a search found them.
        self._followed: dict[str, str] = defaultdict(str)
        self._searched: dict[str, str] = {}

    @abstractmethod
    def _sources_in(self, log: Log) -> list[Source]:
        """Where the log of one instance shows its shape."""

    def failure_in(self, lines: str) -> Failure | None:
        evidence = filter(self._has_a_phrase.search, lines.splitlines(keepends=True))
        self._followed[self.log.origin] += "".join(evidence)
        # SageMaker starts a container again, so a crash before its last start is over.
        since_its_start = lines.rpartition(self.started_phrase)[2]
        found = self.terminal_line and self.terminal_line.search(since_its_start)
        if found:
            return Failure(f"gave up on {self.log.origin}: {line_of(found)}")
        return None

    # The model.

    def _note_models(self) -> None:
        super()._note_models()
        first, *others = [model.env for model in self._models] or [{}]
        self._variables = {
            name: value
            for name, value in first.items()
            if all(other.get(name) == value for other in others)
        }
        loaded = [self._loaded_by(model) or str(model) for model in self._models]
        self.served = ", ".join(dict.fromkeys(loaded)) or None

    def _loaded_by(self, model: HostedModel) -> str | None:
        """The id or path that the server is given; None unless its variables name just one."""
        named = {model.env[name] for name in self.model_variables if model.env.get(name)}
        return named.pop() if len(named) == 1 else None

    def _loaded_by_all(self) -> str | None:
        loaded = {self._loaded_by(model) for model in self._models}
        return loaded.pop() if len(loaded) == 1 else None

    def other_model(self) -> str | None:
        wanted = str(self.spec.model)
        is_an_id = isinstance(self.spec.model, str) and not _is_a_folder(wanted)
        is_proven = bool(self._models)
        for model in self._models:
            loaded = self._loaded_by(model)
            if loaded and is_same_model(loaded, wanted, lambda _: None):
                continue
            if loaded and is_an_id and not os.path.isabs(loaded):
                return f"it serves {loaded}, and the spec's model is {wanted} (DescribeModel)"
            is_proven = False
        if not is_proven and not self._address.models:
            raise self._cannot_compare(wanted)
        return self._other_than_the_url_s()

    # The shape.

    def sources(self) -> list[Source]:
        recent = "each instance's start, in the last hour of the log"
        whole = "each instance's start, in the whole log"
        sources = []
        for name in SHAPE:
            followed = functools.partial(self._setting, name, self._follow, 0)
            searched = functools.partial(self._setting, name, self._search, _TIME_TO_LOG)
            sources.append(Source(recent, (name,), followed, changes=True))
            # The search of an old endpoint's log is slow, so only an assertion makes it.
            sources.append(Source(whole, (name,), searched, changes=True, intrusive=True))
        return sources

    def _follow(self, hosting: Hosting, instance: str) -> str:
        self.log.check_whole()
        if not hosting.log_is_from_the_start:
            raise NoEvidence("the endpoint is older; assert_selected searches its whole log")
        return self._followed[instance]

    def _search(self, hosting: Hosting, instance: str) -> str:
        if self.started_phrase not in self._searched.get(instance, ""):
            self._searched[instance] = self._hosted.search_log(instance, self._phrases)
        return self._searched[instance]

    def _setting(self, name: str, lines_of: LinesOf, patience: float) -> Reading:
        hosting = self._look_at_every_instance(patience)
        values: dict[str, Any] = {}
        proofs = []
        for instance in hosting.instances:
            lines = lines_of(hosting, instance)
            # Part of a start may show part of a shape.
            if self.started_phrase not in lines:
                raise NoEvidence(f"the end of the start of {instance} is not in it")
            found = self._selected_by(instance, lines).evidence(name)
            values[instance] = found.value
            proofs.append(f"{instance}: {found.proof}")
        return {name: (common_value(values), "; ".join(proofs))}

    def _selected_by(self, instance: str, lines: str) -> Selected:
        log = Log(self.log.path.with_name("evidence.log"), self.log.redact)
        log.write(lines.encode())
        log.close()
        return Selected(instance, self._sources_in(log))


def _is_a_folder(model: str) -> bool:
    return model.startswith(("/", ".")) or os.path.isdir(model)
