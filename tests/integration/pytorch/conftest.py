import pytest
import torch


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()
