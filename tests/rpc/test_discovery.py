"""Names and files that change. No real resolver is asked."""

import socket

import pytest

from splitfire.errors import ConfigError
from splitfire.rpc.discovery import Discovery, Endpoint


def addresses(discovery):
    return [endpoint.address for endpoint in discovery.resolve()]


def test_a_name_follows_its_records_and_outlasts_a_failure(monkeypatch):
    def answer(*hosts, error=None):
        def look_up(host, port, **_):
            if error:
                raise socket.gaierror(error, "scripted")
            return [(socket.AF_INET6 if ":" in each else socket.AF_INET, 0, 0, "", (each, port)) for each in hosts]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        return addresses(discovery)

    discovery = Discovery(["decode.test:7"])
    assert answer(error=socket.EAI_AGAIN) == []
    assert answer("127.0.0.3", "::1", "127.0.0.2", "127.0.0.2") == ["127.0.0.2:7", "127.0.0.3:7"]
    assert answer(error=socket.EAI_AGAIN) == ["127.0.0.2:7", "127.0.0.3:7"]
    assert answer("::1") == ["[::1]:7"]
    assert discovery.resolve() == [Endpoint("[::1]:7", "decode.test")]
    assert answer(error=socket.EAI_NONAME) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_is_reread_and_a_bad_edit_changes_nothing(tmp_path, encoding):
    listing = tmp_path / "workers"
    listing.write_text("127.0.0.1:2, [::1]:3  # spare\r\n\r\n127.0.0.1:1\r\n", encoding)
    discovery = Discovery(["127.0.0.1:1", f"@{listing}"])
    right = ["127.0.0.1:1", "127.0.0.1:2", "[::1]:3"]
    assert addresses(discovery) == right
    listing.write_text("127.0.0.1:4\n127.0.0.1\n")
    assert addresses(discovery) == right
    with pytest.raises(ConfigError, match=r"workers, line 2: '127.0.0.1' is not an address"):
        Discovery([f"@{listing}"])
    listing.unlink()
    assert addresses(discovery) == right
    with pytest.raises(ConfigError, match="cannot read the address list"):
        Discovery([f"@{listing}"])
    listing.write_text("")
    assert addresses(discovery) == right[:1]
