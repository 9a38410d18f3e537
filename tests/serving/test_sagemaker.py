"""Real boto3, against a stand-in for AWS. The real toolkit is behind it in tests/real."""

import itertools
import re
import shutil
import sys

import pytest
from support.attaching import attach_fixture  # noqa: F401
from support.images import CHECKOUT
from support.sagemaker import ARCHIVE, EXPIRED, NAME, THROTTLED, sagemaker_fixture  # noqa: F401

from pytest_neuron import LoadError, NoEvidence, TorchServe
from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.sagemaker import clients, workload

URL = f"sagemaker://{NAME}"
SPEC = TorchServe("model", url=URL, load_timeout=60)
DAY = 86400
BANNER = "Torchserve version: 0.11.0\n"
PING = 'pool-2-thread-1 ACCESS_LOG - /127.0.0.1:1 "GET /ping HTTP/1.1" 200 0\n'
pytestmark = pytest.mark.usefixtures("sagemaker")


def attempt(worker=9000, batch_size=4):
    return (
        f"W-{worker}-model_1.0-stdout MODEL_LOG - Listening on port: /tmp/.ts.sock.{worker}\n"
        f"W-{worker}-model_1.0-stdout MODEL_LOG - model_name: model, batchSize: {batch_size}\n"
    )


def load(worker=9000, batch_size=4):
    loaded = f"W-{worker}-model_1.0 TS_METRICS - WorkerLoadTime.Milliseconds:900.0\n"
    return attempt(worker, batch_size) + loaded


CRASH = attempt() + (
    "W-9000-model_1.0-stdout MODEL_LOG - RuntimeError: no weights for endpoint-secret\n"
    "W-9000-model_1.0 org.pytorch.serve.wlm.WorkerThread - Retry worker: 9000 in 1 seconds.\n"
)


@pytest.fixture
def harness(sagemaker, harness):
    """It detaches before the stand-in's variables go."""
    return harness


@pytest.mark.slow
def test_the_documented_example_runs_and_only_reads(runs, sagemaker, harness, tmp_path):
    model = CHECKOUT / "examples/sagemaker_model"
    sagemaker.container = harness.launch(TorchServe(model, flavor="sagemaker")).url
    sagemaker.statuses = ["Creating", "Creating", "InService"]
    sagemaker.log(BANNER + load() + load(9001))
    page = (CHECKOUT / "docs/guides/sagemaker.md").read_text()
    (example,) = re.findall(r"(?ms)^```py\n(.*?)^```", page)
    runs.pytester.makepyfile(example)
    result = runs.pytester.runpytest(f"--neuron-root={tmp_path}", "--neuron-require")
    result.assert_outcomes(passed=1)
    assert result.ret == 0
    described = {"DescribeEndpoint", "DescribeEndpointConfig", "DescribeModel"}
    assert set(sagemaker.calls) == {*described, "FilterLogEvents", "InvokeEndpoint"}


def test_a_crash_loop_in_a_late_log_fails_an_endpoint_that_is_in_service(sagemaker, attach):
    sagemaker.late_readings = 3
    sagemaker.log(BANNER + CRASH + CRASH)
    with pytest.raises(
        LoadError, match="worker 9000 failed to load twice on AllTraffic/i-now"
    ) as e:
        attach(SPEC)
    assert re.search(r"(?s)InService.*ml\.inf2\.48xlarge.*AMI: +none is set", str(e.value))
    assert "no weights for ***" in e.value.diagnosis.evidence


def test_a_failed_endpoint_shows_its_reason(sagemaker, attach):
    sagemaker.statuses = ["Creating", "Creating", "Failed"]
    sagemaker.failure_reason = "InsufficientInstanceCapacity"
    sagemaker.variant["InferenceAmiVersion"] = "al2-ami-sagemaker-inference-neuron-2"
    with pytest.raises(LoadError, match=r"(?s)Failed: InsufficientInstanceCapacity.*neuron-2"):
        attach(SPEC)


def test_old_crashes_do_not_count_and_an_old_start_is_still_evidence(sagemaker, attach):
    sagemaker.created -= 3 * DAY
    sagemaker.changed -= DAY
    sagemaker.log(BANNER + load(batch_size=2) + load(9001), ago=DAY)
    sagemaker.log(BANNER + CRASH + CRASH, "i-replaced", ago=600)
    sagemaker.log(CRASH * 3 + load(), ago=300)
    sagemaker.log(PING)
    server = attach(SPEC)
    server.assert_selected(batch_size=4, workers=2)
    with pytest.raises(AssertionError, match=r"(?s)batch_size 4, not 8.*batchSize: 4"):
        server.assert_batch_size(8)
    assert "i-replaced" not in server.logs

    sagemaker.log("a late line", ago=30)
    server.wait_for_log("a late line")
    assert server.logs.count("GET /ping") == 1
    sagemaker.log(CRASH * 3)
    server.wait_for_log("(?s)late line.*Retry worker")
    with pytest.raises(AssertionError, match="is in a crash loop"):
        server.assert_loaded(json=[1])


def test_instances_are_kept_apart_and_must_agree(sagemaker, attach, harness):
    sagemaker.instances = 2
    sagemaker.log(BANNER + CRASH, "i-a")
    sagemaker.log(BANNER + CRASH + load(batch_size=1), "i-b")
    with pytest.raises(LoadError, match="worker 9000 on AllTraffic/i-a is still loading"):
        harness.time_out(SPEC, once_it_says="worker 9000 on AllTraffic/i-a")
    sagemaker.log(load(), "i-a")
    with pytest.raises(AssertionError, match="4 in AllTraffic/i-a, 1 in AllTraffic/i-b"):
        attach(SPEC).assert_batch_size(4)


@pytest.mark.slow
def test_only_an_invocation_shows_a_load(sagemaker, attach, harness):
    sagemaker.denied = {"FilterLogEvents"}
    server = attach(SPEC)
    with pytest.raises(NoEvidence, match="Give assert_loaded a request"):
        server.assert_loaded()
    with pytest.raises(NoEvidence, match="not authorized to perform FilterLogEvents"):
        server.assert_batch_size(4)
    with pytest.raises(NoEvidence, match="only POST /invocations, and not GET /ping"):
        server.get("/ping")
    with pytest.raises(AssertionError, match=r"(?s)gave 503.*ml\.inf2\.48xlarge"):
        server.assert_loaded(json=[1])
    assert sagemaker.calls.count("InvokeEndpoint") == 1

    model = CHECKOUT / "examples/sagemaker_model"
    sagemaker.container = harness.launch(TorchServe(model, flavor="sagemaker")).url
    for same in (ARCHIVE, "ranker"):
        attach(TorchServe(same, url=URL)).assert_loaded(json=[1])
    invoked = sagemaker.calls.count("InvokeEndpoint")
    assert server.benchmark(json=[1], rate=100, requests=4, warmup=0).answered == 4
    assert sagemaker.calls.count("InvokeEndpoint") == invoked + 4
    with pytest.raises(AssertionError, match=r"serves s3://models/ranker-v2/.* is s3://.*-v3/"):
        attach(TorchServe(ARCHIVE.replace("v2", "v3"), url=URL)).assert_loaded(json=[1])
    with pytest.raises(NoEvidence, match="can't be compared"):
        attach(TorchServe(model, url=URL)).assert_loaded(json=[1])


def test_only_the_container_can_refuse_a_request(sagemaker, attach):
    sagemaker.log(BANNER + load())
    server = attach(SPEC)
    too_large = ("ValidationError", "Request has oversized body")
    silent = ("ModelError", "Your invocation timed out", 424)
    broken = ("ModelStreamError", "The stream was broken")
    sagemaker.refusals["InvokeEndpoint"] = iter([too_large, silent, broken])
    with pytest.raises(NoEvidence, match=r"did not reach the server.*oversized body"):
        server.post("/invocations", json=[1])
    assert [server.post("/invocations", json=[1]).status_code for _ in range(2)] == [424, 424]


def test_what_is_missing_is_named(attach, monkeypatch):
    with pytest.raises(LoadError, match=r'(?s)us-west-2.*Could not find endpoint "typo"'):
        attach(TorchServe("model", url="sagemaker://typo"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    with pytest.raises(LoadError, match=r"(?s)specify a region.*AWS_DEFAULT_REGION"):
        attach(SPEC)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(InputError, match="pip install boto3"):
        attach(SPEC)


@pytest.fixture
def serving(sagemaker, harness):
    """An endpoint whose model has loaded, and answers."""
    model = CHECKOUT / "examples/sagemaker_model"
    sagemaker.container = harness.launch(TorchServe(model, flavor="sagemaker")).url
    sagemaker.log(BANNER + load())


def other_model(attach, harness, model, query=""):
    attach(TorchServe(model, url=URL + query))
    return harness.kind.other_model()


class TestAnUpdate:
    @pytest.fixture(autouse=True)
    def _loaded(self, sagemaker):
        sagemaker.log(BANNER + load())

    def test_that_is_rolled_back_fails_though_the_model_is_named(self, sagemaker, attach):
        sagemaker.statuses = ["Updating", "Updating", "InService"]
        sagemaker.pending_config = "next"
        sagemaker.failure_reason = "did not pass the ping health check"
        with pytest.raises(LoadError, match=r"(?s)rolled back.*ping health.*config, and not next"):
            attach(TorchServe("model", url=f"{URL}?model=ranker"))

    def test_that_is_seen_only_as_it_is_undone_fails(self, sagemaker, attach):
        sagemaker.statuses = ["RollingBack", "InService"]
        with pytest.raises(LoadError, match="rolled back"):
            attach(SPEC)

    def test_that_lands_passes(self, sagemaker, attach):
        sagemaker.statuses = ["Updating", "InService"]
        sagemaker.pending_config = sagemaker.config = "next"
        sagemaker.failure_reason = "that of an earlier update"
        server = attach(SPEC)
        server.assert_batch_size(4)
        sagemaker.config = "one that was never seen pending"
        sagemaker.log("a later line")
        server.wait_for_log("a later line")
        server.assert_batch_size(4)

    def test_that_failed_earlier_needs_the_model_s_name(self, sagemaker, attach, harness):
        sagemaker.failure_reason = "did not pass the ping health check"
        with pytest.raises(LoadError, match=r"(?s)rolled back.*\?model=NAME"):
            attach(SPEC)
        assert other_model(attach, harness, "model", "?model=ranker") is None
        assert "URL's model is newer" in other_model(attach, harness, "model", "?model=newer")


class TestItsModel:
    @pytest.fixture(autouse=True)
    def _loaded(self, sagemaker):
        sagemaker.log(BANNER + load())

    def test_is_that_of_every_instance_pool(self, sagemaker, attach, harness):
        for_trn1 = {"InstanceType": "ml.trn1.2xlarge", "ModelNameOverride": "for-trn1"}
        sagemaker.variant = {"InstancePools": [{"InstanceType": "ml.inf2.xlarge"}, for_trn1]}
        sagemaker.other_models["for-trn1"] = {"ModelDataUrl": "s3://models/trn1.tar.gz"}
        assert "serves s3://models/trn1.tar.gz as for-trn1" in other_model(attach, harness, ARCHIVE)
        assert harness.kind.instance_types() == ("inf2.xlarge", "trn1.2xlarge")
        assert other_model(attach, harness, "./m", "?model=ranker&model=for-trn1") is None

    def test_from_the_registry_has_only_a_name(self, sagemaker, attach, harness):
        sagemaker.model = {"ModelPackageName": "rankers/3"}
        with pytest.raises(NoEvidence, match="says too little of ranker to tell if it is s3:"):
            other_model(attach, harness, ARCHIVE)
        assert other_model(attach, harness, "ranker") is None
        assert "serves ranker" in other_model(attach, harness, "other")

    def test_is_not_proven_by_the_name_that_the_url_gives(self, sagemaker, attach, harness):
        assert other_model(attach, harness, "./m", f"?model={ARCHIVE}") is None
        assert "the URL's model is other" in other_model(attach, harness, "./m", "?model=other")
        assert "URL's model is other" in harness.faults()[0]
        assert "spec's model is s3://b/k" in other_model(
            attach, harness, "s3://b/k", "?model=ranker"
        )
        sagemaker.denied = {"DescribeModel"}
        with pytest.raises(NoEvidence, match="doesn't say which model"):
            other_model(attach, harness, "./m", "?model=ranker")


@pytest.mark.parametrize(("sdk", "conflicts"), [("2.30.0", True), ("2.26.1", False)])
def test_the_image_is_compared_with_the_ami_s_driver(sagemaker, attach, sdk, conflicts):
    sagemaker.statuses = ["Failed"]
    sagemaker.variant["InferenceAmiVersion"] = "al2-ami-sagemaker-inference-neuron-2"
    sagemaker.model["Image"] = f"pytorch-inference-neuronx:2.9.0-neuronx-py312-sdk{sdk}"
    with pytest.raises(LoadError) as error:
        attach(SPEC)
    assert ("has driver 2.19 and the server has runtime 2.32" in str(error.value)) == conflicts


def test_a_failure_shows_how_the_hosted_model_differs_and_no_secret(sagemaker, attach):
    sagemaker.log(BANNER + CRASH + CRASH)
    sagemaker.model["Environment"] |= {
        "SAME": "1",
        "DB_PASSWORD": "pw2",
        "EXTRA": "--api-key only-hosted-key",
        "SAGEMAKER_MODEL_SERVER_WORKERS": "8",
    }
    env = {"SAME": 1, "DB_PASSWORD": "pw1", "ONLY_HERE": "yes"}
    with pytest.raises(LoadError) as error:
        attach(TorchServe("model", url=URL, image="mine:2", workers=1, env=env))
    differences = re.search(r"(?s)differs:(.*?)phase:", str(error.value))[1]
    assert [line.strip() for line in differences.strip().splitlines()] == [
        "image: mine:2 here, pytorch-inference-neuronx:2.1 there",
        "DB_PASSWORD: *** here, another *** there",
        "EXTRA: not set here, --api-key *** there",
        "HF_TOKEN: not set here, *** there",
        "ONLY_HERE: yes here, not set there",
        "SAGEMAKER_MODEL_SERVER_WORKERS: 1 here, 8 there",
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("serving")
def test_the_example_runs_both_ways(runs, sagemaker):
    shutil.copytree(CHECKOUT / "examples", runs.pytester.path, dirs_exist_ok=True)
    example = "test_sagemaker_both_ways.py"
    runs.run(example).assert_outcomes(passed=2)
    attach = f"--neuron-attach=torchserve={URL}?model=ranker"
    runs.run(example, "-k", "not cores", attach).assert_outcomes(passed=1)
    sagemaker.log(load(9001))
    result = runs.run(example, "-k", "not cores", attach)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "*selected workers 2, not 1*",
            "*How the hosted model differs*",
            "*WORKERS: 1 here, not set*",
        ]
    )
    assert "endpoint-secret" not in result.stdout.str()


class TestAPassingFault:
    @pytest.mark.usefixtures("serving")
    def test_is_retried_on_every_call(self, sagemaker, attach):
        calls = ["DescribeEndpoint", "DescribeEndpointConfig", "DescribeModel", "FilterLogEvents"]
        for call in (*calls, "InvokeEndpoint"):
            sagemaker.refusals[call] = iter([THROTTLED] * 2)
        server = attach(TorchServe(ARCHIVE, url=URL))
        server.assert_loaded(json=[1])
        server.assert_batch_size(4)
        assert sagemaker.calls.count("InvokeEndpoint") == 3

    @pytest.mark.usefixtures("serving")
    def test_that_lasts_is_named_and_is_then_forgotten(self, sagemaker, attach, monkeypatch):
        server = attach(SPEC)
        monkeypatch.setattr(workload.SageMakerWorkload, "_is_older_than", lambda *_: True)
        uses = {
            "DescribeEndpoint": lambda: server.assert_loaded(json=[1]),
            "InvokeEndpoint": lambda: server.post("/invocations", json=[1]).raise_for_status(),
            "FilterLogEvents": lambda: (server.assert_batch_size(4), server.logs),
        }
        for refusal, cause in (
            (THROTTLED, "AWS is throttling"),
            (EXPIRED, "credentials .* expired"),
        ):
            for call, use in uses.items():
                sagemaker.refusals = {call: itertools.repeat(refusal)}
                with pytest.raises(NoEvidence, match=f"{cause}.*{call}"):
                    use()
                sagemaker.refusals = {}
                use()

    @pytest.mark.usefixtures("serving")
    def test_is_not_timed(self, sagemaker, attach):
        server = attach(SPEC)
        sagemaker.refusals["InvokeEndpoint"] = iter([THROTTLED])
        with pytest.raises(NoEvidence, match=r"throttling.*A timed request is not retried"):
            server.benchmark(json=[1], requests=3, warmup=0)

    def test_is_not_retried_past_the_deadline(self, sagemaker):
        sagemaker.refusals["DescribeEndpoint"] = itertools.repeat(THROTTLED)
        client = clients.open_client("sagemaker", 60)
        # The first pause may take a second.
        with clients.retrying_for(0.9), pytest.raises(clients.AWS_ERRORS, match="Rate exceeded"):
            client.describe_endpoint(EndpointName=NAME)
        client.close()
        assert sagemaker.calls == ["DescribeEndpoint"]

    def test_at_the_start_does_not_fail_the_next_test(self, runs, sagemaker):
        sagemaker.log(BANNER + load())
        sagemaker.refusals["DescribeEndpoint"] = iter([THROTTLED] * clients._MOST_ATTEMPTS)
        runs.write(
            f"""
            @pytest.mark.parametrize("turn", [1, 2])
            @pytest.mark.neuron_server(TorchServe("model", url={URL!r}))
            def test_it(neuron_server, turn):
                neuron_server.assert_batch_size(4)
            """
        )
        result = runs.run("-v")
        result.stdout.fnmatch_lines(["*test_it[[]1[]] ERROR*", "*test_it[[]2[]] PASSED*"])
        result.stdout.fnmatch_lines(["*evidence: AWS is throttling these calls*"])


def test_cloudwatch_is_asked_only_while_a_test_needs_the_log(sagemaker, attach, monkeypatch):
    monkeypatch.setattr(workload, "_RARER_UNASKED", float("inf"))
    sagemaker.log(BANNER + load())
    server = attach(SPEC)
    asked = len(sagemaker.calls)
    sagemaker.log("a later line")
    assert not server._log.wait_for(re.compile("a later line"), 0.3)
    assert len(sagemaker.calls) == asked
    server.wait_for_log("a later line")
