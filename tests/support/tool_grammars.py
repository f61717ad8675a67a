"""A stand-in for a model, on which llguidance runs a format's grammars: its vocabulary is bytes and markers."""

import re

import llguidance
import numpy as np

from splitfire.chat.chat_format import OutputFormat
from splitfire.chat.reasoning import Reasoning
from splitfire.chat.tools.calls import ToolUse
from splitfire.chat.tools.formats import PARSERS
from support.tool_samples import TOOLS

THINK = Reasoning("<think>", "</think>")
END = 256
VARIED = {
    "type": "object",
    "properties": {
        "maybe": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "unit": {"type": "string", "enum": ["c", "cm", "7"]},
        "word": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "size": {"type": ["string", "null"], "enum": ["7", "true", None]},
        "kind": {"type": "string", "enum": ["a", None], "$comment": "never null"},
        "either": {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 0, "maximum": 9}]},
        "data": {"const": {"$ref": "#/x", "$id": "k"}},
        "on": {"type": "boolean"},
        "point": {"$ref": "#/$defs/point"},
        "count": {"type": "integer", "minimum": 1, "maximum": 30},
    },
    "required": ["word", "point"],
    "$defs": {"point": {"type": "array", "items": {"enum": [1, None, "x"]}, "maxItems": 2}},
}


class Model:
    """Its markers are single tokens, special or not."""

    def __init__(self, name, special, reasoning=THINK):
        self.name, self.format = name, PARSERS[name]
        literals = {*self.format.literals(), reasoning.opening, reasoning.closing}
        self.markers = sorted(text for text in literals if re.fullmatch(r"<[^<>]+>|\[.+\]", text))
        self.ids = {marker: END + 1 + at for at, marker in enumerate(self.markers)}
        self.special_ids = self.ids if special else {}
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>", *map(str.encode, self.markers)]
        self.eos_token_id, self.bos_token_id = END, None
        self.special_token_ids = [END, *self.special_ids.values()]
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, data):
        return list(data)

    def form(self, tools=TOOLS, reasoning=None, **use):
        return OutputFormat(reasoning, self.format, ToolUse(tools, **use), self.special_ids)

    def matcher(self, constraint):
        matcher = llguidance.LLMatcher(self._tokenizer, constraint.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, constraint, completion):
        parts = re.split(f"({'|'.join(map(re.escape, self.markers))})", completion)
        token_ids = [each for part in parts for each in ([self.ids[part]] if part in self.ids else part.encode())]
        matcher = self.matcher(constraint)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def random_completion(self, constraint, rng):
        matcher, completion = self.matcher(constraint), b""
        while True:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            if (token_id := rng.choice(allowed)) == END:
                assert not matcher.is_error(), matcher.get_error()
                return completion.decode()
            assert matcher.consume_token(token_id)
            completion += self.tokens[token_id]
