"""Says what is wrong with a grammar.

As a program, it answers each line of input with a line, both JSON strings. A grammar that takes too long, or overflows
the library's stack, then ends only this process.
"""

import json
import re
import signal
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from splitfire.grammar.constraints import MAX_COMPILE_CPU_S

LIMITS = LLParserLimits(verbose_errors=False)
_MAX_CAUSE_CHARS = 400
_FORCED_BYTES = 64
_TOKEN = re.compile(r"<\[\d+\]>")
# Errors whose own words would not help a client.
_PLAIN_CAUSES = {
    "NoExtension": "it allows no text here",
    "Current row has": "it has too many alternatives at one place, such as hundreds of optional properties",
}
# Places in, and lines of, a grammar that the client never saw.
_NOISE = re.compile(r"at \d+\(\d+\): |^ *\d+ \| .*|^ *\^+$|<non-verbose/>", re.MULTILINE)


def cause_of(error: str) -> str:
    """Makes one short line from one of llguidance's messages. The end of a long one says most."""
    if plain := next((cause for sign, cause in _PLAIN_CAUSES.items() if sign in error), None):
        return plain
    cause = " ".join(_NOISE.sub("", error).split())
    half = _MAX_CAUSE_CHARS // 2
    return cause if len(cause) <= _MAX_CAUSE_CHARS else f"{cause[:half]} ... {cause[-half:]}"


def compile_error(grammar: str) -> str:
    """Returns what is wrong with a grammar, or nothing."""
    if _TOKEN.search(grammar):  # it may name tokens, which only the model's tokeniser has
        return cause_of(LLMatcher.validate_grammar(grammar, limits=LIMITS))
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)
    # As far as every completion goes, so that such an error is found before a stream begins.
    for _ in range(_FORCED_BYTES):
        allowed = [] if matcher.is_stopped() else [at for at, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if len(allowed) != 1 or matcher.is_accepting():
            break
        matcher.consume_token(allowed[0])
    return cause_of(matcher.get_error())


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_CPU_S)  # whose signal kills
        print(json.dumps(compile_error(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
