"""Charts the gaps between one stream's tokens while long prompts arrive, with and without a prefill worker."""

import argparse
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, takewhile

from matplotlib.figure import Figure
from measure import print_table
from streams import arrivals, default_stack

SHAPES = {
    "Prefill and decode apart": (),
    "One worker": ("--prefill-workers", "0"),
    "One worker, 512-token chunks": ("--prefill-workers", "0", "--max-num-batched-tokens", "512"),
}


def run(stack):
    """Four streams decode while two prompts of 1,000 tokens arrive. Times are from the start."""
    list(arrivals(stack, 100, 8))
    done, start, prompts = threading.Event(), time.perf_counter(), []

    def stream():
        return [at - start for at in takewhile(lambda _: not done.is_set(), arrivals(stack, 30, 4000))]

    with ThreadPoolExecutor(4) as pool:
        streams = [pool.submit(stream) for _ in range(4)]
        try:
            for _ in range(2):
                time.sleep(1.5)
                prompts.append((time.perf_counter() - start, next(arrivals(stack, 1000, 1)) - start))
            time.sleep(1)
        finally:
            done.set()
    return streams[0].result(), prompts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", help="the image to write")
    chart, figure, rows = parser.parse_args().chart, Figure(figsize=(8, 5.5), layout="constrained"), []
    for axes, (name, flags) in zip(figure.subplots(3, sharex=True, sharey=True), SHAPES.items(), strict=True):
        with default_stack(*flags) as stack:
            times, prompts = run(stack)
        gaps = {b: 1e3 * (b - a) for a, b in pairwise(times)}
        axes.plot(list(gaps), list(gaps.values()), ".", markersize=4)
        for sent, answered in prompts:
            axes.axvspan(sent, answered, color="tab:orange", alpha=0.15, linewidth=0)
        axes.set(title=name, ylabel="gap (ms)", yscale="log", yticks=[10, 100, 1000], yticklabels=[10, 100, 1000])
        disturbed = [
            gaps[b] for a, b in pairwise(times) if any(b > sent and a < answered for sent, answered in prompts)
        ]
        first_token_ms = 1e3 * statistics.mean(answered - sent for sent, answered in prompts)
        rows.append([name, f"{sorted(disturbed)[int(0.9 * len(disturbed))]:.0f}", f"{first_token_ms:.0f}"])
    axes.set_xlabel("seconds; shaded from a long prompt's arrival to its first token")
    figure.savefig(chart, dpi=100)
    print_table(["Workers", "p90 ITL during a prompt, ms", "The prompt's TTFT, ms"], rows)


if __name__ == "__main__":
    main()
