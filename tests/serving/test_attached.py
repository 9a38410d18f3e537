"""What the assertions make of a server that someone else started."""

import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import requests
from support.attaching import attach_fixture  # noqa: F401
from support.images import archive_of

from pytest_neuron import TGI, VLLM, HTTPServer, LoadError, NoEvidence, TorchServe
from pytest_neuron.errors import InputError


@pytest.mark.slow
@pytest.mark.parametrize("kind", [VLLM, TGI])
def test_only_what_shows_from_outside_is_evidence(harness, attach, kind):
    theirs = harness.launch(kind("org/m", cores=2, batch_size=4))
    with attach(kind("org/m", url=theirs.url, batch_size=4)) as server:
        server.assert_loaded()
        for unseen in (
            lambda: server.assert_batch_size(4),
            lambda: server.logs,
            lambda: server.wait_for_log("never", timeout=3600),
            server.assert_cores_in_use,
            server.assert_cores_released,
        ):
            with pytest.raises(NoEvidence, match="can't be seen from outside"):
                unseen()
        for end in (server.stop, server.kill):
            with pytest.raises(InputError, match="someone else's to stop"):
                end()

    wrong = attach(kind("org/other", url=theirs.url))
    with pytest.raises(AssertionError, match="serves org/m, and the spec's model is org/other"):
        wrong.assert_loaded()
    with pytest.raises(LoadError, match="is not what answers at its URL"):
        attach(kind("org/m", url=f"{theirs.url}/elsewhere", load_timeout=3600))

    server = attach(kind("org/m", url=theirs.url))
    theirs.stop()
    with pytest.raises(AssertionError, match="no longer listens on its port"):
        server.assert_loaded()


@pytest.mark.usefixtures("_slow_tokens")
def test_upstream_vllm_shows_its_batch_size_from_outside(harness, attach):
    theirs = harness.launch(VLLM("org/m", flavor="upstream", batch_size=2))
    server = attach(VLLM("org/m", flavor="upstream", batch_size=8, url=theirs.url))
    with pytest.raises(AssertionError, match="selected batch_size 2, not 8"):
        server.assert_batch_size(8)
    assert server.measure_batch_size() == 2


@pytest.mark.slow
def test_torchserve_is_only_read(harness, attach, short_tmp):
    archive = short_tmp / "tiny.mar"
    archive.write_bytes(archive_of(name="served"))
    theirs = harness.launch(TorchServe(archive, cores=2, batch_size=2))
    where = {"url": theirs.url, "ports": {"management": urlsplit(theirs.management_url).port}}
    described = f"{theirs.management_url}/models/served"
    before = requests.get(described, timeout=60).json()

    server = attach(TorchServe("elsewhere/tiny.mar", batch_size=8, workers=2, **where))
    server.assert_loaded()
    server.assert_loaded(json=[1])
    server.assert_selected(batch_size=2, workers=1)
    with pytest.raises(AssertionError, match="selected batch_size 2, not 8"):
        server.assert_batch_size(8)
    for other in ("other.mar", "served.mar"):
        with pytest.raises(AssertionError, match=rf"tiny\.mar as served, .* model is {other}"):
            attach(TorchServe(other, **where)).assert_loaded()
    with pytest.raises(NoEvidence, match="can't be compared"):
        attach(TorchServe(short_tmp / "folder", **where)).assert_loaded()
    assert requests.get(described, timeout=60).json() == before

    requests.put(f"{described}?min_worker=0&synchronous=true", timeout=60).raise_for_status()
    with pytest.raises(LoadError, match="0 of 1 workers are ready for served"):
        harness.time_out(TorchServe("served", **where), once_it_says="0 of 1 workers")


@pytest.fixture
def behind_tls(tmp_path):
    """A gateway that wants a key, and has only the paths under /staging/v1."""
    pair = [tmp_path / "cert.pem", tmp_path / "key.pem"]
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", pair[0], "-keyout", pair[1]]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)

    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            status = 200 if self.path.startswith("/staging/v1/") else 404
            if self.headers["Authorization"] != "Bearer the-right-key":
                status = 401
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "another"}, {"id": "org/m"}]}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*pair)
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        gateway.socket = context.wrap_socket(gateway.socket, server_side=True)
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{gateway.server_port}/staging", pair[0]
        gateway.shutdown()


@pytest.mark.slow
def test_https_is_verified(attach, behind_tls, monkeypatch):
    url, certificate = behind_tls
    spec = VLLM("org/m", url=url, api_key="the-right-key")
    with pytest.raises(LoadError, match=r"self.signed certificate; REQUESTS_CA_BUNDLE"):
        attach(spec)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", f"{certificate}.gone")
    with pytest.raises(LoadError, match=r"pem\.gone does not exist"):
        attach(spec)

    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    server = attach(spec)
    assert server.model == "org/m"
    assert server.benchmark(path="/v1/predict", json=[1], requests=2).answered == 2
    attach(HTTPServer(url=url, api_key="the-right-key", ready_path="/v1/models")).assert_loaded()
    with pytest.raises(LoadError, match=r"(?s)gave 401.*Give its key as the spec's api_key="):
        attach(HTTPServer(url=url, load_timeout=3600))


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("", "is empty"),
        ("ftp://host", "no scheme, host and port"),
        ("http://host:port", "no scheme, host and port"),
        ("https://me:hunter2@host", "give a token as api_key="),
        ("sagemaker://my_endpoint", "letters, digits and hyphens"),
        ("sagemaker://endpoint/a/b", "letters, digits and hyphens"),
        ("sagemaker://endpoint?token=hunter2", "takes only model=NAME"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url, problem):
    with pytest.raises(InputError, match=re.escape(problem)) as caught:
        VLLM("m", url=url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.usefixtures("_slow_tokens")
def test_vllm_s_gauges_give_any_openai_server_the_batch_checks(harness, attach):
    theirs = harness.launch(VLLM("org/m", batch_size=2))
    server = attach(HTTPServer(url=theirs.url, api="openai"))
    assert server.measure_batch_size() == 2
    server.assert_batch_consistent(["One", "Two"])
