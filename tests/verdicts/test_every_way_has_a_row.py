"""Whatever could launch a server is looked up in the product, and must be accounted for here.

If a test here fails for something new, add its row to `table.WAYS` and name that row below.
"""

import inspect
from dataclasses import dataclass

import pytest
from verdicts.table import COLUMNS, WAYS, Case, cell
from verdicts.test_cells import QUICK

from pytest_neuron import Launcher, plugin
from pytest_neuron.core.runtime import Runtime
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.plugin import marks, options


@dataclass(frozen=True)
class NoRow:
    why: str


def no_row(why, names):
    return dict.fromkeys(names.split(), NoRow(why))


FIXTURES = {
    "neuron_server": ("marker", "marker_names_a_fixture"),
    "neuron_launch": ("launch",),
    "neuron_factory": ("factory_in_a_fixture", "factory_in_a_test"),
    "neuron_container": NoRow("the test starts the container itself, and gets no Server"),
    **no_row("it starts nothing", "neuron_host neuron_lease neuron_check"),
}
LAUNCHER = {"__call__": ("launch",), "run": ("job",)}
RUNTIMES = {
    "ProcessRuntime": ("launch",),
    "DockerRuntime": ("docker", "gpus_in_docker"),
    "KubernetesRuntime": ("pod", "pod_under_dra", "gpus_in_a_pod"),
    "AttachRuntime": ("attached",),
    "MirrorRuntime": ("kept", "kept_by_an_earlier_run"),
    "SageMakerRuntime": ("endpoint", "inference_component"),
}
SPECS = {
    "VLLM": ("marker",),
    "Group": ("group_member", "pod_of_a_group"),
    "Job": ("jobs_model", "job"),
    **no_row("it is only a base class", "ModelSpec LanguageModelSpec TorchServeFields"),
    **no_row("it is launched as VLLM is", "TGI TorchServe HTTPServer"),
    **no_row("it is a group's member", "FrontEnd CommandWorker VLLMWorker"),
    **no_row("it is a compose file's service", "PlainService ServiceJob"),
    **no_row("it is launched as any Group is", "Dynamo ComposeGroup"),
}
OPTIONS = {
    "runtime": ("launch", "docker", "pod"),
    "attach": ("attached", "endpoint", "inference_component"),
    "keep": ("kept", "kept_by_an_earlier_run"),
    "worker_cores": NoRow("it leases cores for pytest itself, and starts nothing"),
    "update_references": NoRow("it changes what one assertion does, and starts nothing"),
    **no_row("it chooses the host or its cores", "accelerator devices cores sim root state_dir"),
    **no_row("it adjusts a way", "image keep_idle kube_context kube_namespace kube_template"),
    **no_row("it limits a wait", "lease_timeout load_timeout release_timeout"),
    **no_row("it says what is shown or kept", "progress live_logs log_dir cache_dir report plan"),
    **no_row("it holds for every way", "require reorder ignore_evidence"),
}
# Each argument of the `neuron` marker is a way, or else is tried in a column.
MARKER_ARGUMENTS = {"own_process": ("own_process",)}


def fixtures():
    return {name for name, value in vars(plugin).items() if type(value) is type(plugin.neuron_host)}


def launcher_methods():
    functions = inspect.getmembers(Launcher, inspect.isfunction)
    return {name for name, function in functions if function.__module__ == Launcher.__module__}


def subclasses(base):
    """The product's own. conftest.py has imported all of its modules."""
    names = set()
    for child in base.__subclasses__():
        if child.__module__.startswith("pytest_neuron."):
            names |= {child.__name__} | subclasses(child)
    return names


@pytest.mark.parametrize(
    ("find", "accounted_for"),
    [
        pytest.param(fixtures, FIXTURES, id="fixtures"),
        pytest.param(launcher_methods, LAUNCHER, id="launcher"),
        pytest.param(lambda: subclasses(Runtime), RUNTIMES, id="runtimes"),
        pytest.param(lambda: subclasses(Spec), SPECS, id="specs"),
        pytest.param(lambda: set(options.OPTIONS), OPTIONS, id="options"),
    ],
)
def test_all_that_the_product_has_is_accounted_for(find, accounted_for):
    assert find() == set(accounted_for)


def test_a_new_runtime_would_be_found():
    class Base:
        pass

    known = type("Known", (Base,), {"__module__": "pytest_neuron.runtimes.known"})
    new = type("New", (known,), {"__module__": "pytest_neuron.runtimes.new"})
    assert subclasses(Base) == {known.__name__, new.__name__}


def test_the_rows_that_are_named_are_those_of_the_table():
    named = set()
    for entries in (FIXTURES, LAUNCHER, RUNTIMES, SPECS, OPTIONS, MARKER_ARGUMENTS):
        for rows in entries.values():
            if not isinstance(rows, NoRow):
                named.update(rows)
    assert named == set(WAYS)


def test_each_argument_of_the_marker_has_a_column_or_a_row():
    tried = {name for case in COLUMNS.values() for name in case.marker}
    assert set(plugin.options.MARKERS) == {"neuron", "neuron_server"}
    assert set(marks._SIGNATURES["neuron"].parameters) == tried | set(MARKER_ARGUMENTS)


def test_a_row_differs_only_in_columns_that_exist():
    assert {name for way in WAYS.values() for name in way.unlike_the_rest} <= set(COLUMNS)


def test_each_row_has_its_control_and_the_quick_cells_apply():
    cells = QUICK | {(way, "healthy") for way in WAYS}
    assert [one for one in cells if not isinstance(cell(*one), Case)] == []
