"""boto3's clients, their one policy for retries, and what their errors mean."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

AWS_ERRORS = (BotoCoreError, ClientError)
# For how long one call is retried, unless its caller has less time.
PATIENCE = 30.0

_TIME_TO_CONNECT = 5.0
_MOST_CONNECTIONS = 512
_MOST_ATTEMPTS = 10
_LONGEST_BACKOFF = 20
_BAD_CREDENTIALS = (
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "UnrecognizedClientException",
)
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
)
# boto3's default session, through which a user chooses a profile, is not safe for threads.
_making_a_client = threading.Lock()
_retry_until: ContextVar[float] = ContextVar("retry_until", default=0.0)


def open_client(service: str, timeout: float) -> Any:
    """A client with botocore's standard retries. It makes them only inside `retrying_for`."""
    config = Config(
        connect_timeout=min(timeout, _TIME_TO_CONNECT),
        read_timeout=timeout,
        retries={"mode": "standard", "total_max_attempts": _MOST_ATTEMPTS},
        max_pool_connections=_MOST_CONNECTIONS,
    )
    with _making_a_client:
        client = boto3.client(service, config=config)
    event = f"needs-retry.{client.meta.service_model.service_id.hyphenize()}"
    client.meta.events.register_first(event, _forbid_retry)
    return client


@contextlib.contextmanager
def retrying_for(seconds: float) -> Iterator[None]:
    """Let this thread's calls be retried for so long."""
    token = _retry_until.set(time.monotonic() + min(seconds, PATIENCE))
    try:
        yield
    finally:
        _retry_until.reset(token)


def _forbid_retry(
    attempts: int, operation: Any, response: Any, caught_exception: Exception | None, **_: Any
) -> bool | None:
    """False forbids another attempt, and None leaves that to botocore."""
    longest_pause = min(2 ** (attempts - 1), _LONGEST_BACKOFF)
    if time.monotonic() + longest_pause > _retry_until.get():
        return False
    if not operation.name.startswith("Invoke"):
        return None
    # To repeat an invocation that may have reached the container would hide its failure.
    error = caught_exception or ClientError(response[1], operation.name)
    return None if _is_throttled(error) or _is_unconnected(error) else False


def code_of(error: Exception) -> str | None:
    """AWS's name for its refusal; None if AWS gave no answer."""
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return None


def status_of(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _is_throttled(error: Exception) -> bool:
    if not isinstance(error, ClientError):
        return False
    is_too_many = status_of(error) == HTTPStatus.TOO_MANY_REQUESTS
    return is_too_many or code_of(error) == "ThrottlingException"


def _is_unconnected(error: Exception) -> bool:
    return isinstance(error, exceptions.ConnectionError)


def lacks_credentials(error: Exception) -> bool:
    return isinstance(error, _NO_CREDENTIALS) or code_of(error) in _BAD_CREDENTIALS


def was_not_let_in(error: Exception) -> bool:
    """Whether the call ended before AWS began on it, so that it says nothing of the endpoint."""
    return _is_throttled(error) or _is_unconnected(error) or lacks_credentials(error)


def may_pass(error: Exception) -> bool:
    """Whether the same call may succeed later."""
    if isinstance(error, ClientError) and status_of(error) >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return True
    return was_not_let_in(error) or isinstance(error, exceptions.HTTPClientError)


def explain(error: Exception) -> str:
    """Quote an error, after its cause if that may pass."""
    if not may_pass(error):
        return str(error)
    cause = "AWS gave no answer"
    if _is_throttled(error):
        cause = "AWS is throttling these calls"
    elif lacks_credentials(error):
        cause = "the credentials for AWS are missing, wrong or expired"
    return f"{cause} ({error})"
