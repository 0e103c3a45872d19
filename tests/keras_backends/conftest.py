"""These tests run on the backend that KERAS_BACKEND names. `make test` runs each in turn."""

import os

import pytest

collect_ignore_glob = [] if "KERAS_BACKEND" in os.environ else ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded():
    import keras

    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
