"""What trials found, and how that ranks the candidates."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec

Key = tuple[str, int, str]  # a problem, a number of rows and a candidate
WRONG = "wrong results"  # starts the fault of a candidate that contradicts the truth


class Outcome(msgspec.Struct, frozen=True):
    """The result of one candidate's trial."""

    problem: str
    rows: int
    candidate: str
    microseconds: float = 0.0
    same_bits: bool = False  # as a batch of a few rows gets. Never a library's, of which one trial would prove nothing
    fault: str = ""  # why it must not run at all

    @property
    def key(self) -> Key:
        return self.problem, self.rows, self.candidate

    def objection(self, needs_same_bits: bool) -> str:
        """Says why it cannot win, if it cannot."""
        return self.fault or ("its last bits differ" if needs_same_bits and not self.same_bits else "")


Outcomes = dict[Key, Outcome]


def ranked(outcomes: Iterable[Outcome], needs_same_bits: bool) -> list[Outcome]:
    """Lists those that may win, from the fastest."""
    eligible = (each for each in outcomes if not each.objection(needs_same_bits))
    return sorted(eligible, key=lambda each: (each.microseconds, each.candidate))


def merged(outcomes: Iterable[Outcome]) -> Outcomes:
    """Joins the outcomes of several ranks. A step waits for its slowest rank, and is wrong if any rank is."""
    result: Outcomes = {}
    for each in outcomes:
        other = result.get(each.key, each)
        worst = max(each.microseconds, other.microseconds), each.same_bits and other.same_bits
        result[each.key] = Outcome(*each.key, *worst, other.fault or each.fault)
    return result


def report(outcomes: Outcomes, needs_same_bits: bool) -> Iterator[str]:
    """Yields the lines of a table: for each problem and number of rows, the winner and then the others."""
    for problem, cases in groupby(map(outcomes.__getitem__, sorted(outcomes)), lambda each: each.problem):
        yield problem
        for rows, group in groupby(cases, lambda each: each.rows):
            tried = list(group)
            times = [f"{each.candidate} {each.microseconds:,.1f} us" for each in ranked(tried, needs_same_bits)]
            first, *others = times or ["no winner"]
            yield f"  {rows:>5} rows  {first}" + (f" (then {', '.join(others)})" if others else "")
            for each in tried:
                if each.fault:
                    yield f"{'':14}dropped {each.candidate}: {each.fault}"
                elif each.objection(needs_same_bits):
                    yield f"{'':14}{each.candidate} has other last bits, and needs --no-batch-invariant"
