import pytest

from hsdump.store.dump.view import members_of
from support.commands import call
from support.plans import Job, save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def planned(model, tmp_path):
    """Plan rows from NAME/rows.jsonl into NAME/dump, and return that job."""

    def plan(name, rows, **flags):
        (tmp_path / name).mkdir(exist_ok=True)
        job = Job(model, tmp_path / name)
        job.plan(rows, **flags)
        return job

    return plan


@pytest.fixture
def select(capsys, tmp_path):
    """Run the command, into the folder of that name."""

    def run(name, *words, status=0):
        outcome = call(capsys, "select", *words, "--output-dir", tmp_path / name)
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def ids(tmp_path):
    """Those of a view's conversations, in order."""

    def listed(name):
        return [
            member.id_prefix + each
            for member in members_of(tmp_path / name)
            for each in member.dump.plan().catalog(["id"])["id"].take(member.indexes).to_pylist()
        ]

    return listed
