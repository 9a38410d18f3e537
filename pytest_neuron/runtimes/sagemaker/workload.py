"""An endpoint that SageMaker hosts, or one of its inference components."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.log import Log
from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.core.runtime import Endpoint, Exit
from pytest_neuron.errors import NoEvidence
from pytest_neuron.probes.client import RemoteEndpoint
from pytest_neuron.probes.hosting import HostedWorkload, Hosting
from pytest_neuron.runtimes.attach.runtime import AttachedWorkload
from pytest_neuron.runtimes.sagemaker import clients
from pytest_neuron.runtimes.sagemaker.cloudwatch import CloudWatchLog
from pytest_neuron.runtimes.sagemaker.description import (
    IN_SERVICE,
    Deployment,
    EndpointState,
    read_deployment,
    read_state,
)
from pytest_neuron.runtimes.sagemaker.differences import differences
from pytest_neuron.runtimes.sagemaker.transport import InvocationAdapter, Invoker
from pytest_neuron.util.urls import hosted_address

_TIME_TO_ANSWER = 10.0
# AWS limits how often a whole account may ask. This is for a test that waits for the answer.
_LOOK_EVERY = 2.0
# Looks are so many times rarer while it is deployed, which takes minutes, and while no test waits.
_RARER_WHILE_DEPLOYED = 5
_RARER_UNASKED = 15
# No bound is documented for how late a line may be.
_LOG_LAG = 60.0
_WILL_NOT_SERVE = ("Failed", "Deleting", "OutOfService", "UpdateRollbackFailed")


class SageMakerWorkload(AttachedWorkload, HostedWorkload):
    """Follows the endpoint's status and log. Its stop lets go of it, and leaves it running."""

    def __init__(self, launch: Launch, log: Log, on_end: Callable[[Exit], None]) -> None:
        """Raises boto3's errors if the endpoint can't be described."""
        self._address = hosted_address(str(launch.url))
        super().__init__(self._address.url, on_end)
        self._launch = launch
        self._log = log
        self._looking = threading.Lock()
        self._looked_at = float("-inf")
        self._trouble: Exception | None = None
        self._detached = threading.Event()
        # The config of the last update that was seen under way, and whether one was being undone.
        self._awaited_config = ""
        self._was_rolling_back = False
        self._outdated_reason = ""
        self._has_served = False
        self._deployment = Deployment((), {}, {})
        self._deployment_is_of: object = None
        with contextlib.ExitStack() as opened:
            self._sagemaker = clients.open_client("sagemaker", _TIME_TO_ANSWER)
            opened.callback(self._sagemaker.close)
            launch.facts["region"] = self._sagemaker.meta.region_name
            with clients.retrying_for(launch.load_timeout):
                self._state = self._describe()
            logs = clients.open_client("logs", _TIME_TO_ANSWER)
            opened.callback(logs.close)
            self._cloudwatch = CloudWatchLog(logs, self._address, log)
            self._invoker = Invoker(self._address)
            opened.callback(self._invoker.close)
            self._clients = opened.pop_all()
        log.catch_up = self._catch_up
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    def _follow(self) -> None:
        """Keeps the log growing for a test that waits on it, and notices a crash in any case."""
        pause = _LOOK_EVERY
        while not self._detached.wait(pause):
            began = time.thread_time()
            if self._log.waiters or self._is_older_than(_RARER_UNASKED * _LOOK_EVERY):
                self._catch_up()
            # Reading a busy log must not slow the requests that a benchmark is timing.
            pause = max(_LOOK_EVERY, 10 * (time.thread_time() - began))
        with self._looking:
            self._clients.close()

    def _is_older_than(self, seconds: float) -> bool:
        return time.monotonic() >= self._looked_at + seconds

    def _catch_up(self) -> None:
        with self._looking:
            pause = _LOOK_EVERY
            if self._state.status != IN_SERVICE:
                pause *= _RARER_WHILE_DEPLOYED
            if self._is_older_than(pause) and not self._detached.is_set():
                with clients.retrying_for(self._launch.load_timeout):
                    self._refresh()
                self._looked_at = time.monotonic()

    def look(self) -> Hosting:
        self._catch_up()
        with self._looking:
            self._raise_any_trouble()
            return Hosting(
                status=self._state.status,
                is_in_service=self._state.status == IN_SERVICE,
                models=self._deployment.models,
                instances=self._cloudwatch.instances,
                instance_count=sum(self._instance_counts.values()),
                log_may_lag=time.time() < self._state.changed + _LOG_LAG,
                requests_may_be_unlogged=time.time() < self._invoker.used_at + _LOG_LAG,
                log_is_from_the_start=self._cloudwatch.is_from_the_start,
            )

    def _refresh(self) -> None:
        try:
            self._state = self._describe()
        except clients.AWS_ERRORS as error:
            self._trouble = error
            self._log.lag = f"its log can't be read just now: {clients.explain(error)}"
            return
        self._trouble = None
        self._cloudwatch.catch_up(self._state, self._instance_counts)

    def _describe(self) -> EndpointState:
        state = read_state(self._sagemaker, self._address)
        self._awaited_config = state.pending_config or self._awaited_config
        self._was_rolling_back |= state.status == "RollingBack"
        self._launch.facts["status"] = ": ".join(filter(None, (state.status, state.failure_reason)))
        deployed = (state.config_name, state.specifications)
        if deployed != self._deployment_is_of:
            self._take(read_deployment(self._sagemaker, state))
            self._deployment_is_of = deployed
        return state

    def _take(self, deployment: Deployment) -> None:
        launch = self._launch
        redact = self._log.redact
        for model in deployment.models:
            # Servers print their variables.
            redact.add_env(model.env)
            redact.add_flags(model.env.values())
        facts = {"region": launch.facts["region"], "status": launch.facts["status"]}
        facts |= deployment.facts
        differs = differences(launch.image_if_started, launch.env, deployment.models)
        if differs:
            facts["differs"] = redact(differs)
        launch.facts = facts
        self._deployment = deployment
        self.instance_types = deployment.instance_types

    @property
    def _instance_counts(self) -> dict[str, int]:
        return self._state.instance_counts or self._deployment.instance_counts

    def _raise_any_trouble(self) -> None:
        trouble = self._trouble
        if trouble:
            # A start would wait out its whole time limit for credentials that nobody renews.
            ends_the_start = clients.lacks_credentials(trouble) and not self._has_served
            if clients.may_pass(trouble) and not ends_the_start:
                raise NoEvidence(clients.explain(trouble))
            raise not_described(trouble)
        if self._state.status in _WILL_NOT_SERVE:
            raise Failure(f"has the status {self._state.status}")
        if self._deployment.needs_a_component:
            remedy = f"Name one in its URL, as in {self.url}/COMPONENT."
            raise Failure("has its models in inference components", remedy=remedy)
        if self._state.status == IN_SERVICE:
            self._refuse_a_failed_update()
            self._has_served = True

    def _refuse_a_failed_update(self) -> None:
        """After one, an endpoint is InService again, with its earlier model."""
        state = self._state
        remedy = "Mend the update, and deploy it again."
        if self._awaited_config == state.config_name:
            self._awaited_config = ""
            self._was_rolling_back = False
            self._outdated_reason = state.failure_reason
        has_a_reason = state.failure_reason not in ("", self._outdated_reason)
        if self._awaited_config:
            evidence = f"it runs the config {state.config_name}, and not {self._awaited_config}"
        elif self._was_rolling_back:
            evidence = "its status was RollingBack"
        elif has_a_reason and not self._address.models:
            evidence = state.failure_reason
            remedy += f" To test what it runs now, name that: {self.url}?model=NAME."
        else:
            return
        raise Failure("was rolled back after a failed update", evidence=evidence, remedy=remedy)

    def search_log(self, instance: str, phrases: Sequence[str]) -> str:
        with clients.retrying_for(clients.PATIENCE):
            return self._cloudwatch.search(self._state, instance, phrases)

    def endpoint(self, port: int) -> Endpoint:
        transport = functools.partial(InvocationAdapter, self._invoker)
        return RemoteEndpoint("", port, self.url, transport=transport)

    def stop(self, grace: float, patience: float) -> None:
        self._detached.set()
        # A look that is being retried ends by itself.
        self._follower.join(1)


def not_described(error: Exception) -> Failure:
    evidence = clients.explain(error)
    remedy = (
        "Check the names in the URL, the region (AWS_DEFAULT_REGION), and that the credentials "
        "allow that call."
    )
    if clients.lacks_credentials(error):
        remedy = "Log in again. boto3 renews a profile's credentials, but not those in variables."
    elif clients.may_pass(error):
        remedy = "Its retries ran out. Run the test again, with fewer workers if AWS is throttling."
    return Failure("can't be reached", Reason.UNREACHABLE, evidence=evidence, remedy=remedy)
