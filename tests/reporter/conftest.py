import pytest

from tests.reporter.host import MODES, Host


@pytest.fixture
def host(tmp_path):
    with Host(tmp_path, "environment") as made:
        yield made


@pytest.fixture(params=MODES)
def host_in_each_mode(tmp_path, request):
    with Host(tmp_path, request.param) as made:
        yield made


@pytest.fixture(params=MODES[:2])
def confining_host(tmp_path, request):
    with Host(tmp_path, request.param) as made:
        yield made
