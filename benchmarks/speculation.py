"""Speculation against plain decoding: three stacks take turns on the same requests, and must write the same texts."""

import argparse
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics

from measure import print_table
from streams import default_stack

from support.stack import MODEL, connect

MODES = {"off": "off", "ngram": "ngram", "draft": MODEL}
PROSE = [word for name in sorted(topics) for word in topics[name].split() if word.rstrip(".,").isalpha()]
PASSAGE = (
    "The harbour office opens at seven, and the first ferry leaves half an hour later. Passengers who bring a bicycle "
    "should arrive early, becuase there is room for only twelve on the lower deck. Tickets are sold at the window and "
    "on board, but the crew cannot give change for large notes. In winter the crossing takes about fifty minutes, and "
    "it may be cancelled when the wind is strong. If that happens, you will recieve a message by six in the morning, "
    "and your ticket stays valid for a week. Dogs travel free as long as they are kept on a lead. The cafe on the "
    "upper deck serves tea, soup and sandwiches untill ten minutes before we dock. Please take all of your luggage "
    "with you when you leave, since the boat returns to the mainland at once."
)
REWRITE = f"Correct the spelling mistakes in this text. Reply with only the corrected text.\n\n{PASSAGE}"


def stream(stack, path, body):
    """The text, the number of its tokens, and the times of the first and the last."""
    body |= {"model": stack.model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    text, times = "", []
    with connect(stack.url) as link:
        link.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = link.getresponse()
        assert response.status == 200, response.read()
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            for choice in event["choices"]:
                if piece := choice.get("text") or choice.get("delta", {}).get("content"):
                    text += piece
                    times.append(time.perf_counter())
    return text, event["usage"]["completion_tokens"], times[0], times[-1]


def complete(stack, seed, tokens):
    """Goes on from 100 words of Python's reference, behind an opening that no cache has."""
    rng = random.Random(seed)
    start = rng.randrange(len(PROSE) - 100)
    prompt = f"{rng.getrandbits(24):x} " + " ".join(PROSE[start : start + 100])
    return stream(stack, "/v1/completions", {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True})


def rewrite(stack, turn, scale):
    body = {"messages": [{"role": "user", "content": REWRITE}], "max_tokens": int(256 * scale), "cache_salt": str(turn)}
    text, tokens, first_s, last_s = stream(stack, "/v1/chat/completions", body)
    return text, (tokens - 1) / (last_s - first_s)


def single(stack, turn, scale):
    text, tokens, first_s, last_s = complete(stack, f"single {turn}", int(128 * scale))
    return text, (tokens - 1) / (last_s - first_s)


def batch(stack, turn, scale):
    start_s = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda at: complete(stack, f"batch {turn} {at}", int(96 * scale)), range(16)))
    return [reply[0] for reply in replies], sum(reply[1] for reply in replies) / (time.perf_counter() - start_s)


WORKLOADS = {"rewrite": (rewrite, 3), "single": (single, 3), "batch": (batch, 1)}  # each with its rounds


def compare(stacks, name, rounds, scale):
    """A row for each mode: its median rate, its median ratio to the first mode in the same round, and its drafts."""
    workload, usual_rounds = WORKLOADS[name]
    rates, before = {mode: [] for mode in stacks}, {mode: stack.service("decode") for mode, stack in stacks.items()}
    for turn in range(rounds or usual_rounds):
        texts = []
        for mode in list(stacks)[:: -1 if turn % 2 else 1]:
            text, rate = workload(stacks[mode], turn, scale)
            texts.append(text)
            rates[mode].append(rate)
        if any(text != texts[0] for text in texts):
            sys.exit(f"the texts of {name} differ: {texts}")
    for mode, stack in stacks.items():
        after = stack.service("decode")
        drafted, accepted = (after[key] - before[mode][key] for key in ("draft_tokens", "draft_tokens_accepted"))
        ratio = statistics.median(own / plain for own, plain in zip(rates[mode], rates["off"], strict=True))
        yield name, mode, f"{statistics.median(rates[mode]):.1f}", f"{ratio:.2f}", f"{accepted} of {drafted}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--modes", nargs="+", choices=list(MODES)[1:], default=list(MODES)[1:])
    parser.add_argument("--rounds", type=int, help="by default 3, and 1 for the batch")
    parser.add_argument("--scale", type=float, default=1, help="of the replies' lengths")
    options = parser.parse_args()
    with ExitStack() as held:
        stacks = {
            mode: held.enter_context(default_stack(f"--speculate={MODES[mode]}")) for mode in ("off", *options.modes)
        }
        for stack in stacks.values():
            complete(stack, "warm-up", 16)
        rows = [row for name in options.workloads for row in compare(stacks, name, options.rounds, options.scale)]
    print_table(["Workload", "`--speculate`", "Tokens/s", "Of `off`", "Drafts accepted"], rows)


if __name__ == "__main__":
    main()
