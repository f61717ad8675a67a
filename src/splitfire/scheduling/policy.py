"""All that tells a prefill worker from a decode worker."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Policy:
    role: str
    step_tokens: int  # the most tokens in one step
    prompt_tokens_beside_decoding: int  # of those, how many go to prompts while a stream waits for the step's end
    hands_over: bool  # a job leaves for another worker after one token

    def with_step_tokens(self, tokens: int | None) -> "Policy":
        """A user's budget replaces both of ours."""
        return self if tokens is None else replace(self, step_tokens=tokens, prompt_tokens_beside_decoding=tokens)


PREFILL = Policy("prefill", step_tokens=512, prompt_tokens_beside_decoding=512, hands_over=True)
DECODE = Policy("decode", step_tokens=512, prompt_tokens_beside_decoding=96, hands_over=False)
