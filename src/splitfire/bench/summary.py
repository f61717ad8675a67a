"""A run's figures. Only requests that completed count towards latency and throughput."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from splitfire.bench.client import Reply


@dataclass(frozen=True)
class Limits:
    first_token_ms: float
    gap_ms: float

    def met_by(self, reply: Reply) -> bool:
        return 1e3 * reply.first_token_s <= self.first_token_ms and 1e3 * max(reply.gaps_s, default=0) <= self.gap_ms


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Summary:
    duration_s: float
    completed: int
    failed: int
    failures: dict[str, int]  # by cause, the commonest first
    first_token_ms: Spread | None
    gap_ms: Spread | None
    whole_request_ms: Spread | None
    prompt_tokens: int
    cached_tokens: int
    cached_share: float
    output_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    within_limits: int
    goodput_per_s: float


def summarise(replies: Sequence[Reply], limits: Limits) -> Summary:
    completed = [reply for reply in replies if reply.failure is None]
    duration_s = max(reply.ended_s for reply in replies) - min(reply.sent_s for reply in replies)
    prompt_tokens = sum(reply.prompt_tokens for reply in completed)
    cached_tokens = sum(reply.cached_tokens for reply in completed)
    output_tokens = sum(reply.output_tokens for reply in completed)
    within_limits = sum(map(limits.met_by, completed))
    return Summary(
        duration_s=duration_s,
        completed=len(completed),
        failed=len(replies) - len(completed),
        failures=dict(Counter(reply.failure for reply in replies if reply.failure is not None).most_common()),
        first_token_ms=spread_ms(reply.first_token_s for reply in completed),
        gap_ms=spread_ms(gap_s for reply in completed for gap_s in reply.gaps_s),
        whole_request_ms=spread_ms(reply.ended_s - reply.sent_s for reply in completed),
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        cached_share=cached_tokens / max(1, prompt_tokens),
        output_tokens=output_tokens,
        requests_per_s=len(completed) / duration_s,
        prompt_tokens_per_s=prompt_tokens / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        within_limits=within_limits,
        goodput_per_s=within_limits / duration_s,
    )


def spread_ms(times_s: Iterable[float]) -> Spread | None:
    ordered = sorted(1e3 * time_s for time_s in times_s)
    if not ordered:
        return None
    # By nearest rank: each percentile is a time that was really seen.
    p50, p90, p99 = (ordered[math.ceil(percent * len(ordered) / 100) - 1] for percent in (50, 90, 99))
    return Spread(fmean(ordered), p50, p90, p99, ordered[-1])
