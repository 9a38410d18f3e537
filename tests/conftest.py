import contextlib
import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest
from support import cluster as cluster_kit
from support import images as image_kit
from support.harness import Harness
from support.runs import Runs

import pytest_neuron
from pytest_neuron.errors import EngineError
from pytest_neuron.kinds.deployments.compose.config import find_compose
from pytest_neuron.runtimes.docker.connection import DockerConnection
from pytest_neuron.util.redaction import redact

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# pytester forgets what a run imported, and a second copy of a class is not the first.
for module in pkgutil.walk_packages(pytest_neuron.__path__, "pytest_neuron."):
    if module.name.endswith("__main__"):
        continue
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        # ci/check-installs.sh runs a part of the suite without the extras.
        if error.name not in ("boto3", "botocore", "kubernetes", "websocket"):
            raise


def pytest_addoption(parser):
    group = parser.getgroup("pytest-neuron's own suite")
    group.addoption("--cluster-context", metavar="NAME", help="a cluster that the tests may change")
    group.addoption(
        "--cluster-load", metavar="COMMAND", help="adds the output of `docker save` to its nodes"
    )
    group.addoption(
        "--cluster-join", metavar="COMMAND", help="keeps a second node in it until its input ends"
    )


def pytest_collection_modifyitems(items):
    """The tests under DRA go last, since the node takes seconds to change over."""
    items.sort(key=lambda item: cluster_kit.dra_of(item) or "")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Runs inside tests see neither this run's settings nor the other installed plugins."""
    for name in list(os.environ):
        if name.startswith(("PYTEST_NEURON_", "PYTEST_XDIST_", "NEURON_", "CUDA_", "HF_TOKEN")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin,pytest_neuron.plugin")
    monkeypatch.setenv("COLUMNS", "200")
    # testcontainers would otherwise guess that ports are on the default gateway.
    monkeypatch.setenv("TESTCONTAINERS_CONNECTION_MODE", "docker_host")
    monkeypatch.setenv("TC_HOST", "127.0.0.1")


@pytest.fixture(autouse=True)
def _own_secrets():
    """What one test calls a secret is not masked in the next."""
    redact.clear()


@pytest.fixture
def _slow_tokens(monkeypatch):
    """A stand-in's batch lasts long enough for a client on a busy host to see it."""
    monkeypatch.setenv("NEURON_SIM_TOKEN_SECONDS", "0.02")


@pytest.fixture
def short_tmp(monkeypatch, tmp_path_factory):
    """A temporary folder that other users can enter, short enough for sockets."""
    tmp_path_factory.getbasetemp()  # or pytest would later put its own folder inside this one
    folder = Path(tempfile.mkdtemp(prefix="pn", dir="/tmp"))
    folder.chmod(0o777)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def harness_for(short_tmp):
    """Makes a leasing process without pytest around it."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(
            contextlib.closing(Harness(short_tmp, *args, **settings))
        )


@pytest.fixture
def harness(harness_for):
    return harness_for()


@pytest.fixture
def runs(pytester, short_tmp):
    """Inner pytest runs, on simulated hosts that they share."""
    with contextlib.closing(Runs(pytester, short_tmp)) as made:
        yield made


@pytest.fixture(scope="session")
def engine():
    if not shutil.which("ldd") or not Path(image_kit.SYSTEM_PYTHON).exists():
        pytest.skip("the test images are made from a Debian host's own Python")
    try:
        connection = DockerConnection()
    except EngineError as error:
        pytest.skip(f"needs a Docker engine (see ci/engine.sh): {error}")
    with contextlib.closing(connection):
        yield connection


@pytest.fixture
def _compose():
    if not find_compose():
        pytest.skip("needs docker-compose on PATH (.ci/run installs conda-forge's)")


@pytest.fixture(scope="session")
def images(engine):
    return image_kit.Images(engine.client)


@pytest.fixture(scope="session")
def _cluster(request, tmp_path_factory):
    context = request.config.getoption("cluster_context")
    load = request.config.getoption("cluster_load")
    if not (context and load):
        pytest.skip("needs --cluster-context and --cluster-load (see ci/cluster.sh)")
    images = request.getfixturevalue("images")
    with cluster_kit.opened(context, load, images, tmp_path_factory.mktemp("cluster")) as opened:
        yield opened


@pytest.fixture
def cluster(_cluster, request, monkeypatch):
    """An idle, healthy cluster. The plugin gets only the rights of the Role in ci/."""
    _cluster.mend(cluster_kit.dra_of(request.node))
    monkeypatch.setenv("KUBECONFIG", str(_cluster.kubeconfig))
    return _cluster


@pytest.fixture(scope="session")
def real_servers(pytestconfig):
    folder = pytestconfig.getoption("real_servers")
    if not folder:
        pytest.skip("needs --real-servers=DIR (see ci/install-servers.sh)")
    return folder.resolve()


@pytest.fixture(scope="session")
def _root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def outsider():
    """Starts processes that hold simulated cores with no lease."""
    from pytest_neuron.simulator import chip

    with contextlib.ExitStack() as stack:

        def hold(root, cores):
            env = {"NEURON_SIM_ROOT": str(root), "NEURON_RT_VISIBLE_CORES": cores}
            env["CUDA_VISIBLE_DEVICES"] = cores
            child = subprocess.Popen(
                [sys.executable, "-IS", chip.__file__, "hold"],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(child)
            assert child.stdout.readline().startswith(b"holding")
            return child

        yield hold
