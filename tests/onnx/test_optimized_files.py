"""What ONNX Runtime's transformer optimiser writes agrees with ONNX Runtime, at sizes that it did not see."""

import pytest

pytestmark = pytest.mark.slow
