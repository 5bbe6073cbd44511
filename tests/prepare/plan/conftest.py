import pytest

from hsdump.prepare.chat.encoder import Encoder
from support.plans import Job, save_model


@pytest.fixture(scope="session")
def weightless_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(weightless_model, tmp_path):
    return Job(weightless_model, tmp_path)


@pytest.fixture
def encoded(monkeypatch):
    """Every conversation that this process tokenizes."""
    seen, encode = [], Encoder.encode

    def recording(self, conversations):
        seen.extend(conversations)
        return encode(self, conversations)

    monkeypatch.setattr(Encoder, "encode", recording)
    return seen
