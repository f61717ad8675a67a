"""GBNF grammars allow the texts that they describe, and no others."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from splitfire.errors import RequestError
from splitfire.grammar.constraints import Constraint

SUMS = """
# A comment, with "quotes" and [brackets].
root ::= sum
sum  ::= term (ws [-+] ws term)*
term ::= [0-9]+ |
         "(" sum ")"
ws   ::= | " "
"""


def accepts(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), Constraint.gbnf(grammar, "grammar").grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "allowed", "refused"),
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "ye", "yesno"]),
        ('root ::= w "x"\r\nw ::= [a-z]+', ["ax", "xxx"], ["x", "ab"]),
        (r'root ::= "\u00e9\x41\U0001F600\[/#\"\\" .', ['éA😀[/#"\\\n'], ['éA😀[/#"\\']),
        (r"root ::= [a&&b~~^[\]-]+ [^\x00-\x60]", ["a&~^[]-é"], ["cé", "aA"]),
        ('root ::= ("a" | "b"){2} x{ 1, } "d"{0,1}\nx ::= "c"', ["abc", "bbccd"], ["ac", "abac", "ab", "abcdd"]),
        ('root ::= start Start a-b a_b\nstart ::= "1"\nStart ::= "2"\na-b ::= "3"\na_b ::=', ["123"], ["12"]),
        ('root ::= ("ab"+)? x*?\nx ::= "c"', ["", "ababcc"], ["abb"]),
        (SUMS, ["1", "(1 + (22-3)) - 4"], ["(1", "1 +", "1  + 2"]),
        ('root ::= "(" root ")" | ', ["", "(())"], ["(()"]),
        ('start: "a" NUMBER\nNUMBER: /[0-9]+/', ["a12"], ["a"]),
    ],
)
def test_the_language_is_the_grammars(grammar, allowed, refused):
    assert [text for text in allowed + refused if accepts(grammar, text)] == allowed


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "no rule named root"),
        ("root ::= a", "a is not defined"),
        ('\nroot ::= "a', "line 2"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a")', "unexpected"),
        ("root ::= *", "nothing to repeat"),
        (r'root ::= "\q"', "unknown escape"),
        (r'root ::= "\ud800"', "no character"),
        ("root ::= <think>", "angle brackets"),
        pytest.param("root ::= " + "(" * 5000, "too deeply", id="groups"),
        pytest.param('root ::= "a"' + "*" * 5000, "too deeply", id="repeats"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        Constraint.gbnf(grammar, "grammar")
