"""Servers that someone else started, from a machine with no Neuron hardware and no Docker."""

import socket

import pytest

from pytest_neuron import VLLM
from pytest_neuron.gate.report import load

KEY = "k3y-of-the-staging-server"


@pytest.fixture
def staging(harness):
    return harness.launch(VLLM("org/m", cores=2, args=["--api-key", KEY]))


@pytest.fixture
def on_a_laptop(runs, tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("bare")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{root}/no-engine.sock")

    def run(*args):
        flags = [f"--neuron-root={root}", f"--neuron-state-dir={root / 'state'}", "-rs"]
        result = runs.pytester.runpytest(*flags, *args)
        assert list(root.iterdir()) == []
        return result

    return run


@pytest.mark.slow
def test_every_way_to_a_server_is_attached_and_the_rest_skip(runs, on_a_laptop, staging):
    runs.write(
        f"""
        SPEC = VLLM("org/m", cores=8, args=["--api-key", "{KEY}"])

        @pytest.fixture
        def spec(): return SPEC

        @pytest.fixture
        def other_spec(): return TGI("other")

        @pytest.fixture(scope="module")
        def service(neuron_factory): return neuron_factory(SPEC)

        @pytest.mark.neuron(family="trn2")
        @pytest.mark.neuron_server(SPEC)
        def test_marker(neuron_server): neuron_server.assert_loaded()

        @pytest.mark.neuron_server("spec")
        def test_spec_fixture(neuron_server): neuron_server.assert_loaded()

        @pytest.mark.neuron(cores=8)
        def test_launch(neuron_launch): neuron_launch(SPEC).assert_loaded()

        def test_factory(service): service.record_outputs(["Hi"], max_tokens=2)

        @pytest.mark.neuron_server(TGI("other"))
        def test_other_marker(): assert False

        @pytest.mark.neuron_server("other_spec")
        def test_other_spec_fixture(): assert False

        def test_other_launch(neuron_launch): neuron_launch(TGI("other"))

        def test_lease(neuron_launch, neuron_lease): assert False
        """
    )
    attach = [f"--neuron-attach=vllm={staging.url}/v1/", "--neuron-attach=unused=localhost:1"]
    on_a_laptop(*attach, "--neuron-plan").stdout.fnmatch_lines(
        [f"attach to vllm m at {staging.url}", "    test_it.py::test_marker"]
    )
    for workers in ("-n0", "-n2"):
        result = on_a_laptop(*attach, workers, "--neuron-report=report.json")
        result.assert_outcomes(passed=4, skipped=4)
        result.stdout.fnmatch_lines(["vllm m *attached*", "warning: --neuron-attach=unused=*"])
        servers = load(runs.pytester.path / "report.json")["servers"]
        facts = [(one["url"], one["reused"], one["model"], one["release"]) for one in servers]
        assert facts == [(staging.url, True, "org/m", None)] * 4
    staging.assert_loaded()


def test_a_url_needs_no_flag_and_its_key_reaches_no_output(runs, on_a_laptop, staging):
    runs.write(
        f"""
        SPEC = VLLM("org/m", url="{staging.url}", api_key="{KEY}\\n")
        pytestmark = pytest.mark.neuron(cores=0)

        @pytest.mark.neuron_server(SPEC)
        def test_marker(neuron_server):
            sent = neuron_server.get("/v1/models").request.headers
            print(sent, SPEC)
            assert not dict(sent)

        def test_launch(neuron_launch):
            neuron_launch(SPEC).assert_loaded()
            with pytest.raises(ValueError, match="has no url, and the marker says cores=0"):
                neuron_launch(VLLM("org/m"))

        def test_wrong_key(neuron_factory):
            neuron_factory(VLLM("org/m", url=SPEC.url, api_key="{KEY}-old", load_timeout=3600))
        """
    )
    result = on_a_laptop("-l", "--neuron-report=report.json", "--junitxml=junit.xml")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*Bearer [*]*", "*refuses the plugin's*", "*Check*api_key*"])
    files = [(runs.pytester.path / name).read_text() for name in ("report.json", "junit.xml")]
    assert KEY not in "".join([result.stdout.str(), *files])


def test_no_cores_is_refused_where_cores_are_used(runs):
    runs.write("@pytest.mark.neuron(cores=0)\ndef test_it(neuron_lease): pass")
    runs.run().stderr.fnmatch_lines(["*cores=0 is for a test that only attaches to servers*"])


@pytest.mark.slow
def test_a_silent_url_fails_without_the_load_timeout(runs, on_a_laptop):
    runs.write("@pytest.mark.neuron_server(TGI('m', load_timeout=3600))\ndef test_it(): pass")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = on_a_laptop(f"--neuron-attach=m={address}", "--neuron-report=report.json")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["LoadError: tgi m can't be reached", f"*url: *http://{address}"])
    result.stdout.fnmatch_lines(["*phase: *starting, after *"])
    assert load(runs.pytester.path / "report.json")["tests"][0]["category"] == "infrastructure"
