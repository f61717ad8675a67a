"""Checks a request in protobuf's wire format before it is parsed.

The parser holds the GIL, and takes a hundred times the size of a message that is all empty submessages. It also keeps
silent about fields that it does not know, though a newer client sets them to change the answer.
"""

import asyncio
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from splitfire.config import MIB
from splitfire.errors import RequestError, TooLarge
from splitfire.rpc.messages import malformed

# The longest chat, with a name, a tool call and reasoning in each message, has about 90,000.
MAX_FIELDS = 1 << 17
# The items of packed lists: the most prompt tokens in a request, and room for the rest.
MAX_NUMBERS = 5 << 20
_FIELDS_A_TURN = 512
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_WIRE_TYPES = {
    FieldDescriptor.TYPE_DOUBLE: _FIXED64,
    FieldDescriptor.TYPE_FLOAT: _FIXED32,
    FieldDescriptor.TYPE_STRING: _SIZED,
    FieldDescriptor.TYPE_BYTES: _SIZED,
    FieldDescriptor.TYPE_MESSAGE: _SIZED,
}
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


async def check_wire(message: bytes, kind: Descriptor) -> None:
    """Raises if the message has too many values, or a field that `kind` lacks. Other tasks run meanwhile."""
    numbers = 0
    for fields, packed in enumerate(_walk(message, 0, len(message), kind, ""), 1):
        if fields > MAX_FIELDS:
            raise TooLarge(f"the request has over {MAX_FIELDS} fields and list items")
        for start in range(packed.start, packed.stop, MIB):
            numbers += len(message[start : min(start + MIB, packed.stop)].translate(None, _CONTINUATION_BYTES))
            if numbers > MAX_NUMBERS:
                raise TooLarge(f"the request has over {MAX_NUMBERS} token ids")
            if len(packed) > MIB:
                await asyncio.sleep(0)
        if fields % _FIELDS_A_TURN == 0:
            await asyncio.sleep(0)


def _walk(message: bytes, position: int, end: int, kind: Descriptor, path: str) -> Iterator[range]:
    """Yields once for each field, at any depth: the bytes of its list if that is packed, or else an empty range."""
    while position < end:
        tag, position = _varint(message, position, end)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            _, stop = _varint(message, position, end)
        elif wire_type == _SIZED:
            size_bytes, position = _varint(message, position, end)
            stop = position + size_bytes
        else:
            stop = position + (8 if wire_type == _FIXED64 else 4)
        if stop > end or not 0 < number < 1 << 29 or wire_type not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise malformed()
        if (field := kind.fields_by_number.get(number)) is None:
            where = path.removesuffix(".")
            cause = f"{where or 'the request'} sets field {number} of {kind.name}, which this server does not know"
            raise RequestError(f"{cause}: it may be older than the client's stubs", field=where or None)
        packed = wire_type != _WIRE_TYPES.get(field.type, _VARINT)
        if packed and not (field.is_repeated and wire_type == _SIZED):
            raise malformed()
        yield range(position, stop if packed else position)
        if field.message_type:
            yield from _walk(message, position, stop, field.message_type, f"{path}{field.name}.")
        position = stop


def _varint(message: bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for index in range(position, min(position + 10, end)):
        value |= (message[index] & 0x7F) << 7 * (index - position)
        if message[index] < 0x80:
            return value, index + 1
    raise malformed()
