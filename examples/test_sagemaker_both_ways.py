"""One spec, in a container here and in a SageMaker endpoint.

    pytest test_sagemaker_both_ways.py
    pytest test_sagemaker_both_ways.py -k "not cores" \
        --neuron-attach='torchserve=sagemaker://staging?model=ranker'

If it passes here and fails there, the failure shows how the two differ.
"""

from pathlib import Path

import pytest

from pytest_neuron import TorchServe

MODEL = Path(__file__).with_name("sagemaker_model")

pytestmark = pytest.mark.neuron_server(TorchServe(MODEL, flavor="sagemaker", cores=2, workers=1))


def test_it_loads_and_answers(neuron_server):
    neuron_server.assert_loaded(json=[1.0, 2.0])
    neuron_server.assert_selected(workers=1)


def test_it_is_on_its_cores(neuron_server):
    """An endpoint's cores can't be seen, so this one is only for a start here."""
    neuron_server.assert_cores_in_use()
