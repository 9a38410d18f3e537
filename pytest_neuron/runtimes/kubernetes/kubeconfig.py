"""Opens the client for one context of a kubeconfig, or says why it can't be."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
from collections.abc import Iterator
from typing import Any

from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.kubernetes.retries import ClusterError
from pytest_neuron.util.redaction import redact


def open_client(files: str, context: str) -> Any:
    try:
        from kubernetes import client, config
    except ImportError:
        raise InputError(
            "--neuron-runtime=kubernetes needs the client: pip install 'kubernetes>=37,<38'"
        ) from None
    import yaml

    configuration = client.Configuration()
    try:
        with _logged_errors() as errors:
            config.load_kube_config(files, context, configuration, persist_config=False)
    except config.ConfigException:
        raise InputError(_why_no_context(files, context)) from None
    except (yaml.YAMLError, OSError, AttributeError, KeyError, TypeError) as error:
        # The error's own text may quote a token.
        raise InputError(
            f"{files} can't be read as a kubeconfig ({type(error).__name__}); check it with "
            "`kubectl config view`"
        ) from None
    if errors:
        redact.add_env(os.environ)
        said = redact(errors[0].getMessage())
        raise ClusterError(f"context {context} got no credentials: {said}", "Log in again.")
    # A proxy drops a silent connection, and a compile is silent for long.
    configuration.keep_alive = True
    configuration.retries = False
    configuration.connection_pool_maxsize = 64
    return client.ApiClient(configuration)


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """Collect the client's logged errors. If its credentials fail, it only logs that."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.ERROR)
    handler.addFilter(lambda record: record.module == "kube_config")
    logging.getLogger().addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger().removeHandler(handler)


def _why_no_context(files: str, context: str) -> str:
    from kubernetes.config import ConfigException, kube_config

    try:
        merged = kube_config.KubeConfigMerger(files).config
    except ConfigException:
        merged = None
    if merged is None:
        return f"there is no kubeconfig at {files}; set KUBECONFIG"
    names = [one["name"] for one in merged.value["contexts"]]
    if context in names:
        return f"context {context} in {files} is incomplete, or names a file that is missing"
    return f"{files} has no context {context}; it has {', '.join(names) or 'none'}"
