from functools import cache

import pytest
from vlm.checkpoints import FAMILIES, tiny_smolvlm


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    return cache(lambda family: FAMILIES[family](tmp_path_factory.mktemp(family)))


@pytest.fixture
def qwen(get_checkpoint):
    return get_checkpoint("qwen3_vl")
