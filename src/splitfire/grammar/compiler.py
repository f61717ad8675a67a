"""Compiles grammars beside the step loop."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import structlog

from splitfire.errors import CheckpointError, Code, RequestError, SplitfireError
from splitfire.files import TOKENIZER
from splitfire.telemetry.logs import describe_failure
from splitfire.tokenizer.generation_config import read_generation_config
from splitfire.tokenizer.tokenizer_files import TokenizerFiles, read_tokenizer_files

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from splitfire.grammar.matcher import Compiled, Matcher

log = structlog.get_logger()

CACHED_GRAMMARS = 32
_THREADS = 2  # so that one slow grammar does not hold up the next


@dataclass(frozen=True)
class GrammarFiles:
    """What grammars need of a model's folder. It is read at the start, since the folder may change under a worker."""

    tokenizer: TokenizerFiles | None
    end_token_ids: frozenset[int]  # but for the tokeniser's own

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(read_tokenizer_files(folder), read_generation_config(folder, None).end_token_ids)


class Grammars:
    """A worker's grammar compiler.

    No tokeniser is imported or built until the first grammar or `prepare`, since most workers never see one.
    """

    def __init__(self, files: GrammarFiles, vocab_size: int) -> None:
        self._files = files
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_THREADS, "grammars")
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def prepare(self) -> None:
        """Loads the tokeniser now, which holds the GIL at length. An error is left to the first job that needs it."""
        self.start('start: "a"', []).exception()

    def start(self, grammar: str, completion_ids: list[int]) -> Future["Matcher"]:
        """Builds a matcher that has accepted the completion so far. The future fails only with RequestError."""
        return self._threads.submit(self._start, grammar, completion_ids)

    def _start(self, grammar: str, completion_ids: list[int]) -> "Matcher":
        try:
            from splitfire.grammar.matcher import Matcher

            return Matcher(self._compiled(grammar), frozenset(self._load().eos_tokens), completion_ids)
        except RequestError:
            raise
        except SplitfireError as error:
            raise RequestError(f"the worker cannot apply constraints: {error}", Code.INTERNAL) from None
        except BaseException as error:  # a panic in the library is no Exception
            log.error("a grammar could not be compiled", exception=describe_failure(error))
            raise RequestError("the constraint could not be compiled", Code.INTERNAL) from None

    def _compile(self, grammar: str) -> "Compiled":
        from llguidance import LLMatcher

        from splitfire.grammar.check import LIMITS
        from splitfire.grammar.matcher import Compiled

        return Compiled(partial(LLMatcher, self._load(), grammar, log_level=0, limits=LIMITS))

    def _load(self) -> "LLTokenizer":
        from splitfire.grammar.tokenizer import grammar_tokenizer
        from splitfire.tokenizer.tokenizer import Tokenizer

        with self._loading:
            if self._tokenizer is None:
                files = self._files
                if not files.tokenizer:
                    raise CheckpointError(f"{TOKENIZER} is missing from its model's folder")
                tokenizer = Tokenizer(files.tokenizer)
                listed = files.end_token_ids if tokenizer.eos_id is None else files.end_token_ids | {tokenizer.eos_id}
                if not (ends := [token_id for token_id in listed if 0 <= token_id < self._vocab_size]):
                    raise RequestError("this model has no end token, which a constraint needs")
                self._tokenizer = grammar_tokenizer(tokenizer, self._vocab_size, ends)
            return self._tokenizer
