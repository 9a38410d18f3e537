"""A scripted API server on loopback, for the faults that a real one can't be made to have."""

import base64
import collections
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

# Answers that are not a status and a body.
HANG_UP = object()
SILENCE = object()
# Among a websocket's messages: its orderly end, and a wait for the client's next bytes.
CLOSE = object()
LISTEN = object()
_WEBSOCKET = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Messages(list):
    """A websocket's, each with the number of its channel first."""


def refusal(status, message="no", reason="", **headers):
    return status, {"kind": "Status", "message": message, "reason": reason}, headers


class ApiServer(ThreadingHTTPServer):
    """Gives the answers of `script` in turn, and then repeats the last.

    A call is named by its method and the last word of its path, as in "GET nodes", or by its method
    alone. A watch is "WATCH pods". An answer may be a function of the request's body.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = {"GET nodes": [refusal(403)]}
        # By the name of the call.
        self.bodies = collections.defaultdict(list)
        self.queries = collections.defaultdict(list)
        self.tokens = []
        self.is_closing = threading.Event()

    def kubeconfig(self, user=None):
        cluster = {"server": f"http://127.0.0.1:{self.server_port}"}
        config = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user or {"token": "not-a-real-token"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        return json.dumps(config)

    def answer(self, call):
        answers = self.script.get(call) or self.script.get(call.split()[0], [refusal(404)])
        return answers.pop(0) if len(answers) > 1 else answers[0]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        method = "WATCH" if "watch=" in url.query else self.command
        call = f"{method} {url.path.rpartition('/')[2]}"
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies[call].append(json.loads(sent or "null"))
        self.server.queries[call].append(parse_qs(url.query))
        self.server.tokens.append(self.headers.get("Authorization"))
        answer = self.server.answer(call)
        if callable(answer):
            answer = answer(json.loads(sent or "null"))
        if answer is SILENCE:
            self.server.is_closing.wait()
        elif isinstance(answer, Messages):
            self._send_messages(answer)
        elif answer is not HANG_UP:
            self._send(answer)

    def _send_messages(self, messages):
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + _WEBSOCKET).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        for message in messages:
            if message is LISTEN:
                self.rfile.read1()
            elif message is CLOSE:
                self.wfile.write(bytes([0x88, 0]))
            else:
                self.wfile.write(bytes([0x82, len(message)]) + message)

    def _send(self, answer):
        status, body, headers = answer if isinstance(answer, tuple) else (200, answer, {})
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with ApiServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_closing.set()
        server.shutdown()
