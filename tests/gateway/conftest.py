import grpc
import openai
import pytest
import tokenizers

from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.fake_worker import FakeWorker, gateway_for
from support.scripted import scripted_rig
from support.stack import wait_for


def pytest_configure(config):
    # The openai client marks /v1/completions so, on every call.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def encode(model_folder):
    backend = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    return lambda text: backend.encode(text).ids


@pytest.fixture(scope="session")
def _scripted():
    with FakeWorker() as worker, gateway_for(worker) as gateway:
        yield worker, gateway


@pytest.fixture
def worker(_scripted, encode):
    """The one decode worker behind `gateway`. Every test must leave both with no request."""
    worker, gateway = _scripted
    worker.script = encode(" word") * 100
    worker.max_jobs = None
    worker.messages.clear()
    yield worker
    wait_for(lambda: not worker.running and gateway.services()[0]["requests"] == 0, 10)
    assert "Traceback" not in gateway.log()


@pytest.fixture
def gateway(_scripted, worker):
    return _scripted[1]


@pytest.fixture
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0, timeout=30) as client:
        yield client


@pytest.fixture
def stub(gateway):
    with grpc.insecure_channel(gateway.grpc_address) as channel:
        yield GatewayServiceStub(channel)


@pytest.fixture(scope="session")
def _rig(model_folder, tmp_path_factory):
    with scripted_rig(model_folder, tmp_path_factory.mktemp("marked")) as rig:
        yield rig


@pytest.fixture
def rig(_rig):
    """A gateway whose scripted model reasons and calls tools."""
    yield _rig
    assert "Traceback" not in _rig.gateway.log()
