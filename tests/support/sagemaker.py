"""A loopback stand-in for the AWS calls that attaching makes. Real boto3 talks to it."""

import contextlib
import json
import os
import re
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest
import requests
from botocore.retries.standard import ExponentialBackoff

from pytest_neuron.runtimes.sagemaker import workload

NAME = "staging"
COMPONENT = "chat"
ARCHIVE = "s3://models/ranker-v2/model.tar.gz"
_PAGE = 40
THROTTLED = ("ThrottlingException", "Rate exceeded")
EXPIRED = ("ExpiredTokenException", "The security token included in the request is expired")
_INVOCATIONS = {
    f"/endpoints/{NAME}/invocations": "InvokeEndpoint",
    f"/endpoints/{NAME}/invocations-response-stream": "InvokeEndpointWithResponseStream",
}


class Refusal(Exception):
    def __init__(self, code, message, status=400, **more):
        self.answer = status, {"x-amzn-ErrorType": code}, {"Message": message, **more}


class SageMaker(ThreadingHTTPServer):
    """One endpoint. Invocations go to `container`, and the log is served late and in pages."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.container = None
        self.calls = []
        self.denied = set()
        # By the call's name: an iterator of the refusals that its next tries get.
        self.refusals = {}
        self.created = self.changed = time.time() - 1
        # One for each DescribeEndpoint. The last one stays.
        self.statuses = ["InService"]
        self.failure_reason = None
        # The config that is being deployed while it is Updating, and the one that it then has.
        self.pending_config = None
        self.config = "config"
        self.model = {
            "Image": "pytorch-inference-neuronx:2.1",
            "ModelDataUrl": ARCHIVE,
            "Environment": {"HF_TOKEN": "endpoint-secret"},
        }
        # The containers of further models, by name.
        self.other_models = {}
        # What DescribeInferenceComponent adds. With it, the variant has no model of its own.
        self.component = None
        # Makes a stream's events from the pieces of the container's reply.
        self.events_of = parts_of
        self.instances = 1
        self.variant = {"InstanceType": "ml.inf2.48xlarge"}
        # So many readings of the log find no group yet.
        self.late_readings = 0
        self._live_log = str
        self._live_lines = 0
        self._events = []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def point_boto3_here(self, monkeypatch):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-west-2",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)

    def host(self, server, **variables):
        """Puts a running container in service, now."""
        self.model["Environment"] |= variables
        self.container = server.url
        self._live_log = lambda: server.logs
        self.changed = time.time()

    def log(self, text, instance="i-now", ago=0):
        for line in text.splitlines():
            event = {"logStreamName": f"AllTraffic/{instance}", "message": line}
            event["eventId"] = str(len(self._events))
            event["timestamp"] = int((time.time() - ago) * 1000)
            self._events.append(event)

    def answer(self, call, headers, body):
        self.calls.append(call)
        if "Credential=dummy-key-id/" not in headers.get("Authorization", ""):
            raise Refusal("MissingAuthenticationTokenException", "it is not signed", 403)
        if call in self.denied:
            raise Refusal("AccessDeniedException", f"not authorized to perform {call}")
        refusal = next(self.refusals.get(call, iter(())), None)
        if refusal:
            raise Refusal(*refusal)
        if call in _INVOCATIONS.values():
            return self._invoke(headers, body, is_streamed=call != "InvokeEndpoint")
        with self._lock:
            return 200, {}, getattr(self, call)(**json.loads(body))

    def DescribeEndpoint(self, EndpointName):
        if EndpointName != NAME:
            raise Refusal("ValidationException", f'Could not find endpoint "{EndpointName}".')
        status = self.statuses.pop(0) if len(self.statuses) > 1 else self.statuses[0]
        endpoint = {"EndpointStatus": status, "EndpointConfigName": self.config}
        endpoint |= {"CreationTime": self.created, "LastModifiedTime": self.changed}
        if status == "InService":
            variant = {"VariantName": "AllTraffic", "CurrentInstanceCount": self.instances}
            endpoint["ProductionVariants"] = [variant]
        if status == "Updating" and self.pending_config:
            endpoint["PendingDeploymentSummary"] = {"EndpointConfigName": self.pending_config}
        if status in ("Failed", "InService") and self.failure_reason:
            endpoint["FailureReason"] = self.failure_reason
        return endpoint

    def DescribeEndpointConfig(self, EndpointConfigName):
        variant = {"VariantName": "AllTraffic", "ModelName": "ranker", **self.variant}
        if self.component is not None:
            del variant["ModelName"]
        return {"ProductionVariants": [variant | {"InitialInstanceCount": self.instances}]}

    def DescribeModel(self, ModelName):
        return {"PrimaryContainer": self.other_models.get(ModelName, self.model)}

    def DescribeInferenceComponent(self, InferenceComponentName):
        if self.component is None or InferenceComponentName != COMPONENT:
            raise Refusal("ValidationException", "Could not find inference component")
        return {
            "InferenceComponentStatus": "InService",
            "Specification": {"ModelName": "ranker"},
            "RuntimeConfig": {"CurrentCopyCount": self.instances},
            "CreationTime": self.created,
            "LastModifiedTime": self.changed,
            **self.component,
        }

    def FilterLogEvents(
        self,
        logGroupName,
        startTime,
        endTime,
        logStreamNamePrefix="",
        filterPattern="",
        nextToken=None,
    ):
        group = f"Endpoints/{NAME}"
        if self.component is not None:
            group = f"InferenceComponents/{COMPONENT}"
        self.late_readings -= 1
        if self.late_readings >= 0 or logGroupName != f"/aws/sagemaker/{group}":
            raise Refusal("ResourceNotFoundException", "The specified log group does not exist.")
        if nextToken is None:
            whole_lines = self._live_log().split("\n")[:-1]
            self.log("\n".join(whole_lines[self._live_lines :]))
            self._live_lines = len(whole_lines)
            return {"events": [], "nextToken": "0"}  # a page may be empty before the end
        phrases = re.findall(r'\?"([^"]+)"', filterPattern) or [""]
        events = [
            event
            for event in sorted(self._events, key=lambda event: event["timestamp"])
            if startTime <= event["timestamp"] <= endTime
            and event["logStreamName"].startswith(logStreamNamePrefix)
            and any(phrase in event["message"] for phrase in phrases)
        ]
        end = int(nextToken) + _PAGE
        page = {"events": events[int(nextToken) : end]}
        if end < len(events):
            page["nextToken"] = str(end)
        return page

    def _invoke(self, headers, body, is_streamed):
        component = None if self.component is None else COMPONENT
        if headers.get("X-Amzn-SageMaker-Inference-Component") != component:
            raise Refusal("ValidationError", "the Inference Component Name header is wrong")
        if self.container is None:
            raise Refusal("ServiceUnavailable", "no instance answers", 503)
        passed = {name: headers[name] for name in ("Content-Type", "Accept")}
        url = f"{self.container}/invocations"
        reply = requests.post(url, body, headers=passed, timeout=60, stream=True)
        if not reply.ok:
            original = {"OriginalStatusCode": reply.status_code, "OriginalMessage": reply.text}
            raise Refusal("ModelError", "Received server error from primary", 424, **original)
        content_type = reply.headers.get("Content-Type", "")
        if is_streamed:
            return 200, {"X-Amzn-SageMaker-Content-Type": content_type}, self._stream(reply)
        return 200, {"Content-Type": content_type}, reply.content

    def _stream(self, reply):
        with reply:
            yield from self.events_of(iter(lambda: reply.raw.read1(1 << 16), b""))


def parts_of(pieces):
    """SageMaker cuts a reply where it likes, so each piece is cut in two."""
    for piece in pieces:
        half = len(piece) // 2
        for part in (piece[:half], piece[half:]):
            yield event(part, {":message-type": "event", ":event-type": "PayloadPart"})


def event(payload, headers):
    """One message in AWS's encoding of event streams."""
    head = b""
    for name, value in headers.items():
        head += struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value))
        head += value.encode()
    message = struct.pack(">II", len(head) + len(payload) + 16, len(head))
    message += struct.pack(">I", zlib.crc32(message)) + head + payload
    return message + struct.pack(">I", zlib.crc32(message))


@pytest.fixture(name="sagemaker")
def sagemaker_fixture(monkeypatch):
    with contextlib.closing(SageMaker()) as stand_in:
        stand_in.point_boto3_here(monkeypatch)
        monkeypatch.setattr(workload, "_LOOK_EVERY", 0.05)
        # botocore decides whether to retry as ever, and doesn't pause.
        monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda self, context: 0.001)
        yield stand_in


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a client may leave
            super().handle()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = self.headers.get("X-Amz-Target", "").rpartition(".")[2]
        call = _INVOCATIONS.get(self.path, call)
        try:
            status, headers, answer = self.server.answer(call, self.headers, body)
        except Refusal as refusal:
            status, headers, answer = refusal.answer
            answer["__type"] = headers["x-amzn-ErrorType"]
        if isinstance(answer, dict):
            answer = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if isinstance(answer, bytes):
            self.send_header("Content-Length", len(answer))
            self.end_headers()
            self.wfile.write(answer)
            return
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with contextlib.closing(answer):
            for message in answer:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(message), message))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass
