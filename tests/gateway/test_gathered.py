import orjson
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.services.gateway.api.gathered import JsonArray, json_pieces

SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner), max_leaves=6
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(VALUES)
def test_the_pieces_are_the_json(value):
    assert list(json_pieces(value)) == [orjson.dumps(value)]


def test_a_large_response_is_written_in_small_pieces():
    array, items = JsonArray(), [f"{at:1000}" for at in range(3000)]
    for item in items:
        array.extend([item])
        array.extend([])
    pieces = list(json_pieces({"a": array.value(), "b": JsonArray().value()}))
    assert orjson.loads(b"".join(pieces)) == {"a": items, "b": []}
    assert max(map(len, pieces)) < 600_000
