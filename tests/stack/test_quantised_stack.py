"""Real stacks with quantised weights or KV: the hand-over, the disk tier, failover, and no sharing between types."""

from types import SimpleNamespace

import pytest

from support.cluster import SMALL_POOL, address_of, logged
from support.fake_worker import gateway_for
from support.models import servable_model
from support.one_answer import check_one_answer
from support.stack import running

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "flags", "other_flags"),
    [
        ("llama-biased", "--kv-cache-dtype=int8", "--kv-cache-dtype=fp8"),
        ("deepseek", "--kv-cache-dtype=fp8", ""),
        ("llama-biased", "--quantization=int8", "--quantization=int4"),
        ("deepseek", "--quantization=int4 --kv-cache-dtype=int8", "--kv-cache-dtype=int8"),
    ],
)
def test_one_answer_through_the_store_its_disk_and_a_failover(tmp_path, name, flags, other_flags):
    check_one_answer(tmp_path, name, flags.split(), other_flags.split())


def test_a_gateway_refuses_a_worker_of_another_type(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CLUSTER_TOKEN", "token")
    model, listing = servable_model("llama", tmp_path / "model"), tmp_path / "workers"
    command = ("decode", str(model), "--port=0", "--kvstore=none", SMALL_POOL)
    with (
        running(*command, "--kv-cache-dtype=int8") as first,
        running(*command, env={"SPLITFIRE_KV_CACHE_DTYPE": "fp8_e4m3"}) as second,
    ):
        listing.write_text(address_of(first))
        with gateway_for(SimpleNamespace(role="decode", address=f"@{listing}"), model=model):
            listing.write_text(f"{address_of(first)} {address_of(second)}")
            logged(second, r"differs from the first decode worker in kv_dtype \(fp8, not int8\)")
