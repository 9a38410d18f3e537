"""Run inside an image by `doctor --image`: start the runtime, then answer on a port."""

import ctypes
import http.server
import runpy
import sys


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers every GET with 200."""

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()


def start_cuda() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    status = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    if status:
        sys.exit(f"CUDA failed to start, with status {status}")


def start_nrt() -> None:
    try:
        runtime = ctypes.CDLL("libnrt.so.1")
    except OSError:
        runtime = ctypes.CDLL("/opt/aws/neuron/lib/libnrt.so.1")
    no_framework = 1
    status = runtime.nrt_init(no_framework, b"", b"")
    if status:
        sys.exit(f"nrt_init failed with status {status}")


def main(port: str, accelerator: str, simulated_runtime: str = "") -> None:
    if simulated_runtime:
        runpy.run_path(simulated_runtime)["claim"]()
    else:
        {"neuron": start_nrt, "nvidia": start_cuda}[accelerator]()
    http.server.HTTPServer(("", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
