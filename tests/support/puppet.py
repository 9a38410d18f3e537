"""The stand-in for vLLM, with more ways to go wrong. It is installed as a program named `vllm`.

MISBEHAVE names one of those below, or one of the simulator's faults. If MISBEHAVE_ONCE names a
file, only the server that makes that file misbehaves. PUPPET_FLAVOR is the build that it plays.
"""

import os
import socket
import sys

from pytest_neuron.simulator import standin, vllm

OTHER_MODEL = "someone/else"
ERROR = {"error": {"message": "the engine is on fire", "type": "InternalServerError", "code": 500}}


def chosen_misbehaviour():
    how = os.environ.get("MISBEHAVE", "")
    if "MISBEHAVE_ONCE" in os.environ:
        try:
            os.close(os.open(os.environ["MISBEHAVE_ONCE"], os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return ""
    return how


def misbehaving(route, how):
    def answer(method, path, body, headers):
        if path == "/facts":
            lnc = os.environ.get("NEURON_LOGICAL_NC_CONFIG")
            return 200, {"pid": os.getpid(), "host": socket.gethostname(), "lnc": lnc, "how": how}
        if path == "/die":
            os._exit(7)
        if path == "/secret" or body == {"tell": "secret"}:
            line = f"my key is {os.environ['VLLM_API_KEY']}"
            standin.say(line)
            return 200, line
        if how == "error-in-200" and method == "POST":
            if body.get("stream"):
                return 200, iter([ERROR, "[DONE]"])
            return 200, ERROR
        return route(method, path, body, headers)

    return answer


def main(words):
    how = chosen_misbehaviour()
    if how in standin.FAULTS:
        os.environ["NEURON_SIM_FAULT"] = how
    if how == "other-model":
        words = ["serve", OTHER_MODEL, *words[2:]]
    vllm.listen = lambda host, port, route: standin.listen(host, port, misbehaving(route, how))
    vllm.main(os.environ["PUPPET_FLAVOR"], words)


if __name__ == "__main__":
    main(sys.argv[1:])
