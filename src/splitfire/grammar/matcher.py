"""The grammar matcher, which tracks where one completion stands in its grammar."""

from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher

from splitfire.errors import RequestError
from splitfire.grammar.check import cause_of
from splitfire.kernels.sampler import TokenMask


class Compiled:
    """A grammar. Its matchers share one lexer, which keeps every state that they reach, and at a limit breaks."""

    def __init__(self, compile: Callable[[], LLMatcher]) -> None:
        self._compile = compile
        self.renew()

    def renew(self) -> None:
        self.start = self._compile()


class Matcher:
    """A grammar's state after a completion's tokens. Every method may raise RequestError, and it is then of no use.

    llguidance reports an error by stopping, which would pass for the end of the completion, so each call is checked.
    """

    def __init__(self, compiled: Compiled, end_token_ids: frozenset[int], completion_ids: list[int]) -> None:
        self.end_token_ids = end_token_ids  # allowed once the text is complete, and never to be accepted
        self._compiled, self._completion_ids = compiled, list(completion_ids)
        self._restart()
        self.allowed = self._mask_despite("lexer error")
        self._ahead: list[tuple[int, TokenMask]] = []  # the last draft's tokens, each with the mask after it
        self._takes_drafts = True

    def accept(self, token_id: int) -> None:
        self._completion_ids.append(token_id)
        self._matcher.consume_token(token_id)
        if self._ahead and self._ahead[0][0] == token_id:
            self.allowed = self._ahead.pop(0)[1]
        else:
            self._ahead.clear()
            # This is the step loop, which can afford to compile only for an error that takes long to come about.
            self.allowed = self._mask_despite("too many states")

    def allowed_along(self, draft_ids: Sequence[int]) -> list[TokenMask]:
        """Returns `allowed`, then the mask after each draft token, up to the first that is forbidden or an end.

        The matcher is left where it was. This never raises: an error along a draft is not the completion's.
        """
        masks = [self.allowed]
        for token_id, (known_id, mask) in zip(draft_ids, self._ahead, strict=False):
            if token_id != known_id:
                break
            masks.append(mask)
        if len(masks) <= len(draft_ids) and self._takes_drafts and not self._look_ahead(draft_ids, masks):
            self._takes_drafts = False
            self._restart()
        return masks

    def _look_ahead(self, draft_ids: Sequence[int], masks: list[TokenMask]) -> bool:
        """Adds to the masks that are known. False if that left the library's matcher broken."""
        self._matcher.consume_tokens(list(draft_ids[: len(masks) - 1]))
        try:
            for token_id in draft_ids[len(masks) - 1 :]:
                if token_id in self.end_token_ids or not masks[-1][token_id // 32] >> token_id % 32 & 1:
                    break
                self._matcher.consume_token(token_id)
                masks.append(self._mask())
        except RequestError:
            return False
        finally:
            self._ahead = list(zip(draft_ids, masks[1:], strict=False))
        return len(masks) == 1 or self._matcher.rollback(len(masks) - 1)

    def _restart(self) -> None:
        self._matcher = self._compiled.start.deep_copy()
        self._matcher.consume_tokens(self._completion_ids)

    def _mask_despite(self, error: str) -> TokenMask:
        """Computes the token mask, with a new lexer if the first attempt fails with `error`."""
        try:
            return self._mask()
        except RequestError:
            if error not in self._matcher.get_error():
                raise
        self._compiled.renew()
        self._restart()
        return self._mask()

    def _mask(self) -> TokenMask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error() or not mask.any():
            cause = cause_of(self._matcher.get_error()) or "it allows no token"
            raise RequestError(f"the constraint cannot be followed: {cause}")
        return mask
