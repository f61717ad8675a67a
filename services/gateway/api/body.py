"""Reads a request's body within the limits, decompresses it, and parses its JSON."""

import asyncio
import codecs
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from http import HTTPStatus
from typing import TypeVar

import orjson
import structlog

from splitfire.config import MIB
from splitfire.errors import RequestError, TooLarge
from splitfire.rpc.server import MAX_MESSAGE_BYTES
from splitfire.services.gateway.admission import BodyShare, let_streams_run
from splitfire.services.gateway.api.context import RequestContext
from splitfire.services.gateway.api.errors import HttpError
from splitfire.services.gateway.api.validation import Json, convert, whole_number

T = TypeVar("T")

# Parsing holds the GIL for a time that follows the number of values, far more than the number of bytes.
MAX_BODY_VALUES = 1 << 20
# Larger bodies are checked in a thread, which the event loop can interrupt.
_INLINE_BYTES = 64 << 10
_PIECE_BYTES = 256 << 10
_MAX_ZSTD_WINDOW_BYTES = 8 * MIB  # what RFC 9659 allows in HTTP


async def read_json(context: RequestContext, parse: Callable[[Json], T]) -> T:
    """Returns what `parse` makes of the body's JSON object."""
    body = await _read(context)
    context.body_bytes = len(body)
    try:
        return await run_sized(len(body), lambda: parse(_document(body)))
    finally:  # the body may have named the request, and a thread could not bind that for this task
        structlog.contextvars.bind_contextvars(request_id=context.request_id)


async def run_sized(size_bytes: int, work: Callable[[], T]) -> T:
    """Runs work on JSON of this size, where it will not hold up the streams."""
    if size_bytes <= _INLINE_BYTES:
        return work()
    await let_streams_run(size_bytes)
    return await asyncio.to_thread(work)


def count_values(json: bytes) -> int:
    """Returns a number that is no less than that of the JSON values, without parsing."""
    return len(json) - len(json.translate(None, b",[{"))


def _document(body: bytearray) -> Json:
    """The parser also refuses NaN, infinities, lone surrogates and deep nesting."""
    try:
        value = orjson.loads(memoryview(body)[3:] if body.startswith(codecs.BOM_UTF8) else body)
    except orjson.JSONDecodeError as error:
        # Whatever is wrong with the bytes, the parser's own message blames surrogates.
        cause = "it is not UTF-8: send it in that encoding" if "not valid UTF-8" in error.msg else error
        raise RequestError(f"the body is not valid JSON: {cause}") from None
    document: Json = value if isinstance(value, dict) else convert(value, dict)
    if float in map(type, document.values()):
        document.update(zip(document, map(whole_number, document.values()), strict=True))
    return document


async def _read(context: RequestContext) -> bytearray:
    encoding = (context.header("content-encoding") or "identity").strip().lower()
    if encoding != "identity" and encoding not in _DECODERS:
        message = f"the Content-Encoding {encoding[:40]!r} is not supported: send {', '.join(_DECODERS)} or none"
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message, {"accept-encoding": ", ".join(_DECODERS)})
    share = context.body_share
    body = await _collect(context.body_chunks(), share, int(context.header("content-length") or 0))
    return body if encoding == "identity" else await _collect(_decoded(body, encoding), share, 0)


async def _collect(chunks: AsyncIterator[bytes], share: BodyShare, size_bytes: int) -> bytearray:
    """Joins a body whose declared size is `size_bytes`, and stops as soon as it is known to pass a limit."""
    body, values = bytearray(), 0
    _check_size(size_bytes)
    async for chunk in chunks:
        _check_size(size_bytes := max(size_bytes, len(body) + len(chunk)))
        share.grow(len(chunk), size_bytes)
        body += chunk
        if (values := values + count_values(chunk)) > MAX_BODY_VALUES:
            cause = f"the body has over {MAX_BODY_VALUES} commas and brackets"
            raise TooLarge(f"the prompt or another field is too long: {cause}")
    return body


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_MESSAGE_BYTES:
        raise TooLarge(f"the request's body is over the limit of {MAX_MESSAGE_BYTES // MIB} MiB")


async def _decoded(body: bytearray, encoding: str) -> AsyncIterator[bytes]:
    """Decompresses a piece at a time, so that a small body cannot take more memory than the limit."""
    pieces = _DECODERS[encoding](body)
    try:
        while piece := await asyncio.to_thread(next, pieces, b""):
            yield piece
    except ValueError as error:
        raise RequestError(f"the body is not valid {encoding}, as its Content-Encoding says: {error}") from None


def _inflate(body: bytearray) -> Iterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with gzip's header or zlib's
    try:
        for start in range(0, len(body), _PIECE_BYTES):
            data = bytes(body[start : start + _PIECE_BYTES])
            while piece := inflater.decompress(data, _PIECE_BYTES):
                yield piece
                data = inflater.unconsumed_tail
            if inflater.unused_data:
                raise ValueError("more bytes follow its end")
    except zlib.error as error:
        raise ValueError(error) from None
    if not inflater.eof:
        raise ValueError("it is cut off")


def _unzstd(body: bytearray) -> Iterator[bytes]:
    import zstandard  # few clients need it

    decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW_BYTES)
    try:
        with decompressor.stream_reader(body, read_across_frames=True) as reader:
            while piece := reader.read(_PIECE_BYTES):
                yield piece
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


_DECODERS: dict[str, Callable[[bytearray], Iterator[bytes]]] = {"gzip": _inflate, "deflate": _inflate, "zstd": _unzstd}
