import pytest


@pytest.fixture(autouse=True)
def through_the_router(monkeypatch):
    monkeypatch.setenv("MQ_TRANSPORT", "tcp")
