"""The server answers and, if it is built for Neuron, is on its cores."""

from __future__ import annotations

from pytest_neuron.checks.asking import Asker, Task
from pytest_neuron.checks.run import CheckRun
from pytest_neuron.errors import NoEvidence, hide_expected
from pytest_neuron.serving.server import Server

__tracebackhide__ = hide_expected


def check(run: CheckRun) -> None:
    request = run.request
    if run.server._kind.model_client.api and Asker.of(run).task is Task.CHAT:
        request = {"messages": "Count to ten."}
    run.server.assert_loaded(**request)
    if not request and not run.server._kind.model_client.api:
        run.not_judged("whether its model answers, since it was given no request of your own")
    for member in filter(_should_fill_its_cores, run.server._servers()):
        try:
            member.assert_cores_in_use()
        except NoEvidence as why:
            run.not_judged(str(why).partition(":\n")[0])


def _should_fill_its_cores(server: Server) -> bool:
    """One that may leave cores idle is left to the judge, which fails it if it takes none."""
    kind = server._kind
    if server.spec.url or not kind.is_accelerated(kind.launch.known_packages or {}):
        return False
    degree: int = server.selected.get("tensor_parallel", 1)
    return len(server.lease.cores) == degree
