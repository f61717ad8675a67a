"""Where one reply stands in its grammar."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from splitfire.errors import RequestError
from splitfire.kernels.draws import TokenMask
from splitfire.text.grammar_check import cause_of


class Matcher:
    """Its state follows from the reply's tokens alone. Every method may raise RequestError, and it is then of no use.

    llguidance reports a fault by stopping, which would pass for the end of the reply, so each call is checked.
    """

    def __init__(self, matcher: LLMatcher, end_token_ids: frozenset[int], reply_ids: list[int]) -> None:
        self.end_token_ids = end_token_ids  # allowed once the text is complete, and never to be accepted
        self._matcher = matcher
        matcher.consume_tokens(reply_ids)
        self.allowed = self._mask()

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self.allowed = self._mask()

    def allowed_along(self, draft_ids: Sequence[int]) -> list[TokenMask]:
        """`allowed`, then what it would be after each drafted token, up to the first that is forbidden or an end.

        The matcher is left where it was.
        """
        masks = [self.allowed]
        for token_id in draft_ids:
            if token_id in self.end_token_ids or not masks[-1][token_id // 32] >> token_id % 32 & 1:
                break
            self._matcher.consume_token(token_id)
            masks.append(self._mask())
        if len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
        return masks

    def _mask(self) -> TokenMask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error() or not mask.any():
            cause = cause_of(self._matcher.get_error()) or "it allows no token"
            raise RequestError(f"the constraint cannot be followed: {cause}")
        return mask
