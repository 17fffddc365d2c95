import pytest


@pytest.fixture(autouse=True)
def _quick(forked_graders):
    pass
