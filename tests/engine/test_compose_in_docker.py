"""Whole compose files, read by real Compose and run on a real engine."""

import json
import re
import shutil
import textwrap

import pytest
from support.images import CHECKOUT
from support.keepers import stop_keepers
from support.waiting import eventually

from pytest_neuron import Group, LoadError
from pytest_neuron.errors import NoEvidence
from pytest_neuron.serving.preparation import Preparer
from pytest_neuron.util.tags import TAG_LABEL, is_under

pytestmark = pytest.mark.usefixtures("_compose")

SECRET = "s3cr3t-0123456789"
SERVE = "python3 -m http.server 80"


@pytest.fixture(scope="module")
def nginx(images, real_servers):
    return images.nginx(real_servers)


@pytest.fixture
def docker(harness_for, engine):
    return harness_for(runtime="docker")


@pytest.fixture
def launch(docker, images, tmp_path):
    def launch(text, **arguments):
        (tmp_path / "compose.yaml").write_text(textwrap.dedent(text))
        variables = {"BARE": images.bare, "SERVE": SERVE, "WORD": SECRET}
        return docker.launch(Group.from_compose(tmp_path, variables=variables, **arguments))

    return launch


def test_the_manual_s_replicas_behind_nginx_are_kept_until_their_file_changes(
    runs, images, nginx, monkeypatch, request
):
    request.addfinalizer(stop_keepers)
    monkeypatch.setenv("VLLM_IMAGE", images.imitation("optimum"))
    monkeypatch.setenv("NGINX_IMAGE", nginx)
    folder = runs.pytester.path / "examples/compose/replicas"
    shutil.copytree(CHECKOUT / "examples/compose/replicas", folder)
    example = re.search(
        r"(?s)```python\n(.*?)```", (CHECKOUT / "docs/guides/compose.md").read_text()
    )[1]
    runs.write(example, name="test_example")
    runs.write(
        """
        @pytest.mark.neuron_server(Group.from_compose("examples/compose/replicas"))
        def test_it(neuron_server):
            neuron_server.assert_loaded()
            neuron_server.assert_cores_in_use()
        """
    )

    def members(*args):
        result, report = runs.report("--neuron-runtime=docker", "--neuron-keep", *args)
        result.assert_outcomes(passed=1)
        return [server["reused"] for server in report["servers"]]

    assert members("test_it.py") == [False] * 3
    assert members("test_it.py", "-n1") == [True] * 3

    file = folder / "compose.yaml"
    file.write_text(file.read_text().replace("SEQUENCE_LENGTH: 4096", "SEQUENCE_LENGTH: 2048"))
    assert members("test_example.py") == [False] * 3


def test_services_meet_as_their_file_says_and_leave_nothing(launch, docker, engine, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the-host-s-own-token")
    group = launch(
        """
        services:
          seed:
            image: $BARE
            command: [sh, -c, "cat /run/secrets/word /note; echo seeded >> /data/file"]
            volumes: ["data:/data"]
            secrets: [word]
            configs: [note]
          store:
            image: $BARE
            command: [sh, -c, "env; sleep 1; exec $SERVE"]
            working_dir: /data
            container_name: by-container
            volumes: ["data:/data:ro"]
            networks: {back: {aliases: [by-alias]}}
            depends_on: {seed: {condition: service_completed_successfully}}
            healthcheck:
              test: python3 -c "import socket; socket.create_connection(('127.0.0.1', 80))"
              interval: 0.3s
              start_period: 5m
          front:
            image: $BARE
            entrypoint: [sh, -c]
            command:
              - |
                set -e
                for host in store by-container by-alias by-link; do
                  python3 -c "import urllib.request as u
                u.urlretrieve('http://$$host/file', '/$$host')"
                done
                exec $SERVE
            ports: ["8080:80"]
            networks: [default, back]
            links: ["store:by-link"]
            depends_on: {store: {condition: service_healthy}}
        networks: {back: }
        volumes: {data: }
        secrets: {word: {environment: WORD}}
        configs: {note: {content: " costs $$5 {shared}"}}
        """
    )
    group.assert_loaded()
    assert group.get("/by-link").text == "seeded\n"
    assert group["seed"].logs.strip() == "*** costs $5 {shared}"
    assert "HF_TOKEN" not in group["store"].logs

    containers = engine.containers_under(docker.owner.id)
    assert {port["IP"] for one in containers for port in one["Ports"]} == {"127.0.0.1"}
    networks = {frozenset(one["NetworkSettings"]["Networks"]) for one in containers}
    seed, store, front = sorted(networks, key=len)
    assert (seed & store, seed | store) == (set(), front)

    assert docker.end() == []
    ours = {"label": TAG_LABEL}
    left = [*engine.quick.networks(filters=ours), *engine.quick.volumes(ours)["Volumes"]]
    assert not [one for one in left if is_under(one["Labels"][TAG_LABEL], docker.owner.id)]


def test_a_plain_dependency_waits_only_for_the_start(launch, tmp_path):
    # The front is healthy only once its worker has run, and only while this file is there.
    group = launch(
        """
        services:
          front:
            image: $BARE
            command: $SERVE --directory /nowhere
            volumes: [".:/here"]
            expose: [80]
            healthcheck: {test: cat /here/joined, interval: 0.2s, retries: 1}
          worker:
            image: $BARE
            command: [sh, -c, "sleep 1; echo > /here/joined; exec sleep 600"]
            volumes: [".:/here"]
            depends_on: [front]
        """,
        entry="front",
    )
    with pytest.raises(NoEvidence, match=r"GET / gave 404 .* assert_loaded\(path="):
        group.assert_loaded()

    def complaint():
        with pytest.raises((AssertionError, NoEvidence)) as error:
            group.assert_loaded()
        return str(error.value)

    (tmp_path / "joined").unlink()
    eventually(lambda: re.search("(?s)unhealthy.*No such file", complaint()), 60)


FAILS = {"test": "echo no $WORD; exit 3", "interval": "0.1s", "retries": 2}


@pytest.mark.parametrize(
    ("keys", "condition", "words"),
    [
        ({"healthcheck": FAILS}, "healthy", r"(?s)found unhealthy.*code 3, with no \*\*\*"),
        ({}, "healthy", "has no health check to pass"),
        ({"command": "sh -c 'exit 7'"}, "completed_successfully", "exited with code 7"),
    ],
)
def test_a_condition_that_fails_ends_the_start(launch, keys, condition, words):
    first = {"image": "$BARE", "command": "$SERVE", "secrets": ["word"]} | keys
    waits = {"first": {"condition": f"service_{condition}"}}
    last = {"image": "$BARE", "command": "$SERVE", "ports": [80], "depends_on": waits}
    file = {
        "services": {"first": first, "last": last},
        "secrets": {"word": {"environment": "WORD"}},
    }
    with pytest.raises(LoadError, match=words) as error:
        launch(json.dumps(file))
    assert error.value.member == "first"
    assert error.value.server["last"].logs == ""


def test_a_proxy_that_leads_nowhere_is_not_loaded(launch, nginx, monkeypatch):
    # The short limit is for the proxy's answer. Its container may take longer to start.
    monkeypatch.setattr(Preparer, "load_timeout_of", lambda *_: 240)
    text = f"""
        services:
          app: {{image: $BARE, command: $SERVE}}
          proxy:
            image: {nginx}
            ports: [80]
            depends_on: [app]
            configs: [{{source: conf, target: /etc/nginx/nginx.conf}}]
        configs:
          conf:
            content: |
              events {{}}
              http {{ server {{ location / {{ proxy_pass http://app:81; }} }} }}
    """
    with pytest.raises(LoadError, match=r"(?s)proxy.*no good answer for 0\.5 s.*GET / gave 502"):
        launch(text, services={"proxy": {"load_timeout": 0.5}})


def test_a_stock_server_must_pass_its_health_check_too(launch, images, tmp_path):
    text = f"""
        services:
          llm:
            image: {images.imitation("optimum")}
            environment: {{SM_ON_MODEL: org/m, SM_ON_TENSOR_PARALLEL_SIZE: 2}}
            devices: [/dev/neuron0]
            volumes: [".:/here"]
            healthcheck: {{test: cat /here/well, interval: 0.2s, retries: 1}}
    """
    (tmp_path / "well").touch()
    group = launch(text)
    group.assert_loaded()

    def complaint():
        try:
            return group.assert_loaded()
        except AssertionError as error:
            return str(error)

    (tmp_path / "well").unlink()
    eventually(complaint, 60)
    assert re.match("llm: vllm m is unhealthy; .*No such file", complaint())
