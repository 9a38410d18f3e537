"""The addresses of servers that are already running."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from pytest_neuron.errors import InputError

SAGEMAKER = "sagemaker://"
_USUAL_PORTS = {"http": 80, "https": 443}
_ENDPOINT_NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_EXPECTED = "give one such as http://host:8000, https://host or sagemaker://ENDPOINT"


@dataclass(frozen=True)
class HostedAddress:
    """The parts of sagemaker://ENDPOINT/COMPONENT?model=NAME."""

    endpoint: str
    component: str
    # The hosted models that may stand for the spec's, each by its name or its data's URL.
    models: tuple[str, ...]

    @property
    def url(self) -> str:
        """Without the models."""
        return f"{SAGEMAKER}{self.endpoint}/{self.component}".rstrip("/")


def hosted_address(url: str) -> HostedAddress:
    path, _, query = url[len(SAGEMAKER) :].partition("?")
    endpoint, has_component, component = path.rstrip("/").partition("/")
    names = [endpoint, component] if has_component else [endpoint]
    if not all(map(_ENDPOINT_NAME.fullmatch, names)):
        raise InputError(
            "the name of a SageMaker endpoint or component has up to 63 letters, digits and hyphens"
        )
    models = []
    for pair in query.split("&") if query else ():
        key, _, model = pair.partition("=")
        if key != "model" or not model:
            raise InputError("after its ?, a sagemaker:// URL takes only model=NAME")
        models.append(unquote(model))
    return HostedAddress(endpoint, component, tuple(models))


def parse_url(given: object) -> str:
    """The URL to which a server's paths are added. Errors don't repeat it: it may hold a secret."""
    if not isinstance(given, str) or not given.strip():
        raise InputError(f"the URL is empty, or is no text; {_EXPECTED}")
    text = given.strip()
    if text.lower().startswith(SAGEMAKER):
        query = text.partition("?")[2]
        return f"{hosted_address(text).url}?{query}".removesuffix("?")
    if "://" not in text:
        text = f"http://{text}"
    try:
        parts = urlsplit(text)
        is_whole = parts.scheme in _USUAL_PORTS and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or re.search(r"\s", text):
        raise InputError(f"the URL has no scheme, host and port that can be used; {_EXPECTED}")
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise InputError("the URL may have no query or password; give a token as api_key=")
    # OpenAI's clients are given a base that ends in /v1.
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def port_of(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or _USUAL_PORTS.get(parts.scheme, _USUAL_PORTS["https"])
