"""Asks the Hub whether a cached revision has moved, without the third of a second that its client takes to import.

Only a plain "the same commit" or "no network" is decided here. Anything else, such as a redirect, a proxy or a need for
a token, is left to the client.
"""

import os
import re
from contextlib import closing
from functools import cache
from urllib.parse import quote, urlsplit


def may_move(revision: str | None) -> bool:
    """Returns whether the Hub is to be asked about a revision: it is a branch or a tag, and the network is allowed."""
    offline = os.getenv("HF_HUB_OFFLINE") or os.getenv("TRANSFORMERS_OFFLINE") or ""
    return offline.upper() not in ("1", "ON", "YES", "TRUE") and not re.fullmatch(r"[0-9a-f]{40}", revision or "")


@cache
def is_current(repository: str, revision: str | None, file: str, commit: str) -> bool:
    """Returns whether the cached commit may be served with no further question."""
    if not may_move(revision):
        return True
    if any(os.getenv(name) or os.getenv(name.upper()) for name in ("http_proxy", "https_proxy", "all_proxy")):
        return False
    import http.client
    import ssl

    try:
        hub = urlsplit(os.getenv("HF_ENDPOINT", "https://huggingface.co").rstrip("/"))
        connect = http.client.HTTPSConnection if hub.scheme == "https" else http.client.HTTPConnection
        with closing(connect(hub.netloc, timeout=float(os.getenv("HF_HUB_ETAG_TIMEOUT") or 10))) as link:
            link.request("HEAD", f"{hub.path}/{repository}/resolve/{quote(revision or 'main', safe='')}/{quote(file)}")
            return link.getresponse().getheader("X-Repo-Commit") == commit
    except (ssl.SSLError, http.client.HTTPException, ValueError):
        return False
    except OSError:
        return True  # the client would fall back on its cache too
