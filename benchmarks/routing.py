"""Runs a Mooncake-format trace through the real router and eviction code, with simulated prefill workers."""

import argparse
import gc
import sys
from pathlib import Path
from statistics import fmean

from splitfire.bench.trace import read_trace
from splitfire.errors import ConfigError
from support.simulation import COMPUTE_TOKENS_PER_S, Prompt, Simulation, one_lru_hits

TOTAL_BLOCKS = (5_000, 10_000, 20_000, 50_000, 2_000_000)
MORE_WORKERS = (32, 128, 1000)
WORKER_BLOCKS = 2_500
COLUMNS = "Case", "Workers", "Blocks", "Hits", "One LRU", "Ratio", "Busiest", "Busy", "First token, s", "Decision, us"


def print_row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report(prompts, case, workers, worker_blocks, **options):
    outcome = Simulation(workers, worker_blocks, **options).run(prompts)
    blocks = options.get("store_blocks") or workers * worker_blocks
    lru, p99 = one_lru_hits(prompts, blocks), len(prompts) * 99 // 100
    hits = f"{outcome.hits:.2%}", f"{lru:.2%}", f"{outcome.hits / lru:.3f}" if lru else "-"
    balance = f"{outcome.imbalance:.2f}", f"{outcome.utilisation:.0%}"
    first_token = f"{fmean(outcome.first_token_s):.2f} / {outcome.first_token_s[p99]:.1f}"
    decision = f"{1e6 * fmean(outcome.decision_s):.0f} / {1e6 * outcome.decision_s[p99]:.0f}"
    print_row((case, workers, f"{blocks:,}", *hits, *balance, first_token, decision))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--tokens-per-s", type=float, default=COMPUTE_TOKENS_PER_S, help="a worker's speed")
    arguments = parser.parse_args()
    try:
        prompts = list(map(Prompt, read_trace(arguments.trace)))
    except ConfigError as error:
        sys.exit(f"error: {error}")
    gc.freeze()  # or collections that walk the whole trace would be timed as decisions
    speed = {"tokens_per_s": arguments.tokens_per_s}
    print("Times are mean / p99. A decision's is real, and a first token's simulated.\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for blocks in TOTAL_BLOCKS:
        report(prompts, "Own caches", 8, blocks // 8, **speed)
    report(prompts, "By load alone", 8, WORKER_BLOCKS, by_cache=False, **speed)
    report(prompts, "With a store", 8, TOTAL_BLOCKS[0] // 8, store_blocks=50_000, **speed)
    for workers in MORE_WORKERS:
        report(prompts, "Own caches", workers, WORKER_BLOCKS, **speed)


if __name__ == "__main__":
    main()
