"""Cross-origin requests from the browser front ends that `--allowed-origins` admits."""

from splitfire.services.gateway.access import Access, refused_origin
from splitfire.services.gateway.api.context import Headers, RequestContext

_PREFLIGHT_CACHE_S = 600


def cors_headers(context: RequestContext, access: Access) -> Headers:
    """Returns the headers that let the caller's page read a response, if its origin is allowed."""
    origin = context.header("origin")
    if origin is None or not access.allows_origin(origin):
        return ()
    return [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", b"x-request-id, retry-after"),
        (b"vary", b"origin"),
    ]


def is_preflight(context: RequestContext) -> bool:
    return context.method == "OPTIONS" and context.header("access-control-request-method") is not None


async def answer_preflight(context: RequestContext) -> None:
    """A browser sends no key with a preflight, so the answer depends on the origin alone."""
    if not context.cors_headers:
        raise refused_origin(context.header("origin") or "")
    headers = [
        (b"access-control-allow-methods", b"GET, POST"),
        (b"access-control-allow-headers", (context.header("access-control-request-headers") or "").encode("latin-1")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", b"%d" % _PREFLIGHT_CACHE_S),
    ]
    await context.respond_empty(headers)
