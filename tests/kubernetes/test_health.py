"""A health check as a readiness probe."""

from types import SimpleNamespace

import pytest

from pytest_neuron.core.runtime import Health
from pytest_neuron.runtimes.kubernetes import health
from pytest_neuron.runtimes.kubernetes.watch import PodState

SECOND = 10**9
CHECK = {"test": ["CMD", "check"], "interval": SECOND, "timeout": SECOND, "retries": 2}
SAID = "Readiness probe failed: no model"


@pytest.mark.parametrize(
    ("test", "command"),
    [
        (["CMD", "test", "$(HOME)"], ["test", "$$(HOME)"]),
        (["CMD-SHELL", "a || b"], ["sh", "-c", "a || b"]),
        ("a || b", ["sh", "-c", "a || b"]),
    ],
)
def test_each_form_of_a_test(test, command):
    assert health.probe_for({"test": test, "interval": SECOND // 2}) == {
        "exec": {"command": command},
        "periodSeconds": 1,
        "timeoutSeconds": 30,
        "failureThreshold": 3,
    }


@pytest.mark.parametrize("options", [{}, {"healthcheck": {"test": ["NONE"]}}])
def test_a_pod_with_no_check_is_not_taken_for_healthy(options):
    assert health.health_reader(None, options) is None


@pytest.fixture
def read(monkeypatch):
    """Reads a running pod's health at some second."""
    events = SimpleNamespace(path=str, call=lambda *_, **__: {"items": [{"message": SAID}]})
    reader = health.HealthReader(events, CHECK | {"start_period": 60 * SECOND})

    def read(second, ready):
        monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=lambda: second))
        container = {"name": "main", "ready": ready, "state": {"running": {}}}
        status = {"containerStatuses": [container]}
        return reader.read(PodState({"metadata": {"uid": "1"}, "status": status}))

    return read


def test_a_check_that_never_passes_is_unhealthy_after_its_start_period_and_retries(read):
    assert [read(second, ready=False).status for second in (1, 62)] == ["starting"] * 2
    assert read(65, ready=False) == Health("unhealthy", SAID)


def test_a_check_that_has_passed_gets_no_start_period_again(read):
    assert read(1, ready=True).status == "healthy"
    assert read(2, ready=False) == Health("unhealthy", SAID)
