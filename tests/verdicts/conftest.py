import pytest
from support.sagemaker import sagemaker_fixture  # noqa: F401

pytest.register_assert_rewrite("verdicts.trial")
