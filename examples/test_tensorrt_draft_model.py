"""Dynamo with TensorRT-LLM on two GPUs, and a draft model from the hub.

With TensorRT-LLM 1.3.0rc4 this worker died of a TypeError, after pages of its ranks' warnings, and
the front end went on answering 200. Here the start ends at once, with that TypeError as its
evidence, and the ranks are stopped.

Put Llama 3.1 8B Instruct in models/llama, and run it with --neuron-accelerator=nvidia.
"""

from pathlib import Path

import pytest

from pytest_neuron import Dynamo, HTTPServer

HERE = Path(__file__).parent
MODEL = HERE / "models/llama"
WORKER = HTTPServer(
    "python3 -m dynamo.trtllm --model-path /model --served-model-name llama"
    " --tensor-parallel-size 2 --max-batch-size 4 --max-seq-len 4096"
    " --extra-engine-args /config/draft.yaml",
    image="nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.6.1",
    volumes={MODEL: "/model:ro", HERE / "tensorrt": "/config:ro"},
    cores=2,
)


@pytest.mark.skipif(not MODEL.exists(), reason=f"needs a model in {MODEL}")
@pytest.mark.neuron(family="nvidia")
@pytest.mark.neuron_server(Dynamo(worker=WORKER))
def test_both_ranks_load_and_neither_is_left(neuron_server):
    neuron_server.assert_loaded()
    neuron_server.assert_cores_in_use()
    # From the engine's log. Dynamo's card says 4096 even after the engine has cut the length.
    neuron_server.assert_selected(batch_size=4, sequence_length=4096)
    neuron_server.stop()
    neuron_server.assert_cores_released()
