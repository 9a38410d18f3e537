"""A server in a SageMaker endpoint, of which only the description, the log and one route show."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.readiness import Failure, NotReady, Obstacle
from pytest_neuron.errors import NoEvidence, RequestError, hide_expected
from pytest_neuron.kinds.attached import AttachedKind, ItsSpec
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.hosting import HostedModel, HostedWorkload, Hosting
from pytest_neuron.util.urls import hosted_address
from pytest_neuron.util.waiting import backoff

__tracebackhide__ = hide_expected


class HostedKind(AttachedKind[ItsSpec]):
    """Waits for an endpoint to be in service, and knows the models that it has."""

    def __init__(self, spec: ItsSpec, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        self._address = hosted_address(str(spec.url))
        self._models: tuple[HostedModel, ...] = ()

    def configure(self) -> None:
        """Also note the variables of a start here, for a failure to compare with the model's."""
        super().configure()
        for name, value in self.spec.env.items():
            self.launch.env[name] = None if value is None else str(value)

    def _usual_load_timeout(self) -> float:
        """The run's own limit, since SageMaker says when an endpoint is on its way."""
        return self.launch.load_timeout

    def instance_types(self) -> tuple[str, ...]:
        try:
            return self._hosted.instance_types
        except RequestError:
            return ()  # it was never reached

    @property
    def _hosted(self) -> HostedWorkload:
        workload = self.access.workload
        assert isinstance(workload, HostedWorkload)
        return workload

    def ready(self) -> NotReady | None:
        try:
            hosting = self._hosted.look()
        except NoEvidence as why:
            return NotReady(str(why), Obstacle.UNSEEN, "Run the test again when AWS answers.")
        self._models = hosting.models
        self._note_models()
        if not hosting.is_in_service:
            return NotReady(f"its status is {hosting.status}")
        return self._ready_in_service(hosting)

    def _note_models(self) -> None:
        served = [model.source or model.name for model in self._models]
        self.served = ", ".join(dict.fromkeys(served)) or None

    def _ready_in_service(self, hosting: Hosting) -> NotReady | None:
        return None

    def _other_than(self, names: Sequence[str], whose: str) -> str | None:
        """How a hosted model differs from all of these, each a model's name or its data's."""
        if not self._models:
            raise NoEvidence("SageMaker doesn't say which model it has")
        wanted = " or ".join(names)
        others = [model for model in self._models if not any(map(model.is_called, names))]
        for model in others:
            if all(map(model.can_be_compared_with, names)):
                return f"it serves {model}, and {whose} model is {wanted} (DescribeModel)"
        if others:
            raise NoEvidence(f"SageMaker says too little of {others[0]} to tell if it is {wanted}")
        return None

    def _other_than_the_url_s(self) -> str | None:
        if not self._address.models:
            return None
        return self._other_than(self._address.models, "the URL's")

    def _cannot_compare(self, wanted: str) -> NoEvidence:
        return NoEvidence(
            f"{self.served or 'its model'} can't be compared with {wanted}. Name the hosted model "
            f"that stands for it, by its name or its S3 URL: {self._address.url}?model=NAME"
        )

    def _look_at_every_instance(self, patience: float = 0) -> Hosting:
        """Raises `NoEvidence` unless the log of each instance can be read.

        `patience` is for one that logs no pings, and so shows only by the lines of a request.
        """
        for _ in backoff(patience):
            try:
                hosting = self._hosted.look()
            except Failure as failure:
                why = ": ".join(filter(None, (f"the endpoint {failure}", failure.evidence)))
                raise NoEvidence(why) from None
            why_not = self.log.unavailable or self.log.lag
            if why_not:
                raise NoEvidence(why_not)
            wanted = max(hosting.instance_count, 1)
            if len(hosting.instances) >= wanted:
                return hosting
            if not hosting.requests_may_be_unlogged:
                break
        raise NoEvidence(f"{len(hosting.instances)} of {wanted} instances have logged lately")
