import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.bench.client import RequestResult
from splitfire.bench.summary import Limits, spread_ms, summarise
from splitfire.bench.workload import Api, Workload


@settings(derandomize=True)
@given(st.lists(st.floats(0, 100), min_size=1, max_size=300))
def test_percentiles_are_numpys(times_s):
    expected = np.percentile(1e3 * np.array(times_s), [50, 90, 99, 100], method="inverted_cdf")
    assert dataclasses.astuple(spread_ms(times_s)) == pytest.approx((1e3 * np.mean(times_s), *expected))


def test_a_summary_worked_out_by_hand():
    completions = [
        RequestResult(0.0, 1.0, [0.5, 0.75, 1.0], prompt_tokens=10, output_tokens=3),  # just within both limits
        RequestResult(1.0, 2.0, [2.0], prompt_tokens=10, output_tokens=1),  # a late first token
        RequestResult(1.0, 2.0, [1.25, 2.0], prompt_tokens=10, output_tokens=4),  # a stall
        RequestResult(2.0, 4.0, [2.125, 4.0], prompt_tokens=10, output_tokens=2, failure="the connection broke"),
    ]
    summary = summarise(completions, Limits(first_token_ms=500, gap_ms=250))
    assert (summary.duration_s, summary.completed, summary.failed, summary.within_limits) == (4, 3, 1, 1)
    assert (summary.first_token_ms.p50, summary.first_token_ms.max) == (500, 1000)
    assert (summary.gap_ms.p50, summary.gap_ms.p90) == (250, 750)
    assert (summary.requests_per_s, summary.goodput_per_s) == (0.75, 0.25)
    assert (summary.prompt_tokens_per_s, summary.output_tokens_per_s) == (7.5, 2)


def test_arrivals_are_a_seeded_poisson_process():
    workload = Workload(7, 20_000, 1, 1, True, Api.COMPLETIONS, rate_per_s=50, concurrency=None)
    waits_s = np.diff(workload.arrivals_s())
    assert (waits_s.mean(), waits_s.std(), np.median(waits_s)) == pytest.approx(
        (0.02, 0.02, 0.02 * np.log(2)), rel=0.03
    )
    assert workload.arrivals_s() == workload.arrivals_s() != dataclasses.replace(workload, seed=8).arrivals_s()
