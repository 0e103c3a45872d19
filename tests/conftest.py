from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SLOPECAP_CACHE", str(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test files are not beside this checkout")
    return folder


@pytest.fixture
def data(tmp_path):
    from runs import make_data

    return make_data(tmp_path / "data.npz")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
