"""Chooses among the workers of one role, without looking at each of them."""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from splitfire.kv.keys import digest
from splitfire.services.gateway.routing import costs
from splitfire.services.gateway.routing.costs import Demand, Load
from splitfire.services.gateway.routing.estimate import CacheEstimate, Mark, Popularity

W = TypeVar("W", bound=Hashable)

# Traffic is halved each time that the mean worker has had this much more.
_HALF_LIFE_TOKENS = 1 << 20
# Up to this many holders of a prefix are compared. Among more, one is soon met in the order of load.
_FEW_HOLDERS = 32
_WORD = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15

_by_load = attrgetter("place")


def hash_word(*fields: bytes) -> int:
    return int.from_bytes(digest(*fields)[:8])


@dataclass(frozen=True)
class Profile:
    identity: bytes  # the same for every gateway
    rank: int  # unique; of equal workers, the lowest is chosen
    capacity_tokens: int
    max_replies: int


@dataclass(eq=False, slots=True)
class _Seat(Generic[W]):
    worker: W
    profile: Profile
    seed: int
    traffic_tokens: float
    own: Load = field(default_factory=Load)
    foreign: Load = field(default_factory=Load)
    place: tuple[float, int] = (0, 0)  # the cost of its load, and its rank


@dataclass(eq=False, slots=True)
class Booking(Generic[W]):
    """One job's part in a worker's load."""

    router: "Router[W]"
    seat: _Seat[W]
    demand: Demand
    cached_tokens: int
    load: Load


class Router(Generic[W]):
    def __init__(self) -> None:
        self.estimate: CacheEstimate[_Seat[W]] = CacheEstimate()
        self._popularity = Popularity()
        self._seats: dict[W, _Seat[W]] = {}
        self._order: list[_Seat[W]] = []  # the least loaded first
        self._tokens_since_halving = 0.0

    def __iter__(self) -> Iterator[W]:
        return iter(self._seats)

    def __contains__(self, worker: W) -> bool:
        return worker in self._seats

    def add(self, worker: W, profile: Profile) -> None:
        """It starts level with the others, or it would get every job until it had caught up."""
        traffic_tokens = min((seat.traffic_tokens for seat in self._order), default=0)
        seat = self._seats[worker] = _Seat(worker, profile, hash_word(profile.identity), traffic_tokens)
        self.estimate.add(seat, profile.capacity_tokens)
        self._enter(seat)

    def remove(self, worker: W) -> None:
        """Forgets its cache. Its bookings may still be ended, to no effect."""
        seat = self._seats.pop(worker)
        self.estimate.remove(seat)
        self._leave(seat)

    def choose(self, demand: Demand, usable: Callable[[W], bool]) -> W | None:
        """The cheapest usable worker. Of those with equally much cached, only the least loaded can be it."""
        best = next((seat for seat in self._order if usable(seat.worker)), None)
        if best is None:
            return None
        least_load = best_cost = best.place[0]
        home = None if demand.session is None else self._home(demand.session)
        home_saving = 0.0
        for saving, holders in reversed(self._savings(demand)):
            if home in holders:
                home_saving = max(home_saving, saving)
            if least_load - saving < best_cost:
                seat = self._least_loaded(holders, usable)
                if seat and seat.place[0] - saving < best_cost:
                    best, best_cost = seat, seat.place[0] - saving
        if home and usable(home.worker) and home.place[0] - home_saving - demand.home_saving < best_cost:
            return home.worker
        return best.worker

    def computed_tokens(self, worker: W, demand: Demand) -> int:
        """Those that neither its cache nor the store would spare it."""
        return demand.computed_tokens(self.estimate.cached_tokens(self._seats[worker], demand.marks))

    def book(self, worker: W, demand: Demand) -> Booking[W]:
        """The prompt counts as cached there from now on, so that others with its prefix follow it and wait."""
        seat = self._seats[worker]
        cached_tokens = self.estimate.cached_tokens(seat, demand.marks)
        self.estimate.note(seat, demand.marks)
        self._popularity.note(demand.marks)
        work = demand.work(cached_tokens)
        booking = Booking(self, seat, demand, cached_tokens, Load())
        seat.traffic_tokens += demand.traffic_tokens
        self._rebook(booking, Load(work, int(demand.held_tokens > 0), demand.held_tokens))
        self._tokens_since_halving += demand.traffic_tokens
        if self._tokens_since_halving >= _HALF_LIFE_TOKENS * len(self._seats):
            self._halve_traffic()
        return booking

    def start(self, booking: Booking[W]) -> None:
        """The job has its first token from that worker."""
        self._rebook(booking, booking.load._replace(queued_tokens=0))

    def end(self, booking: Booking[W], marks: Sequence[Mark] = ()) -> None:
        """`marks` are those of all that it leaves in the worker's cache."""
        if marks and self._has(booking.seat):
            self.estimate.note(booking.seat, marks)
        self._rebook(booking, Load())

    def retract(self, booking: Booking[W]) -> None:
        """The worker has declined the job, so it gains nothing from it."""
        if self._has(booking.seat):
            self.estimate.retract(booking.seat, booking.demand.marks, booking.cached_tokens)
            booking.seat.traffic_tokens = max(0, booking.seat.traffic_tokens - booking.demand.traffic_tokens)
        self.end(booking)

    def set_foreign_load(self, worker: W, load: Load) -> None:
        """What other gateways have there."""
        if seat := self._seats.get(worker):
            self._leave(seat)
            seat.foreign = load
            self._enter(seat)

    def _savings(self, demand: Demand) -> list[tuple[float, set[_Seat[W]]]]:
        """What the workers' caches save, least first, each with all the workers that save as much."""
        savings: list[tuple[float, set[_Seat[W]]]] = []
        saving, start = 0.0, 0
        for (key, end), holders in self.estimate.holders(demand.marks):
            saving += demand.saving(start, end, self._popularity.uses(key))
            start = end
            if savings and len(savings[-1][1]) == len(holders):
                savings.pop()
            savings.append((saving, holders))
        return savings

    def _least_loaded(self, seats: set[_Seat[W]], usable: Callable[[W], bool]) -> _Seat[W] | None:
        ordered = sorted(seats, key=_by_load) if len(seats) <= _FEW_HOLDERS else filter(seats.__contains__, self._order)
        return next((seat for seat in ordered if usable(seat.worker)), None)

    def _home(self, session: int) -> _Seat[W]:
        """By rendezvous hashing: a worker that joins or leaves moves only its own sessions."""
        scores = [(seat.seed ^ session) * _ODD & _WORD for seat in self._order]
        return self._order[scores.index(max(scores))]

    def _has(self, seat: _Seat[W]) -> bool:
        return self._seats.get(seat.worker) is seat

    def _rebook(self, booking: Booking[W], load: Load) -> None:
        if self._has(seat := booking.seat):
            self._leave(seat)
            seat.own = seat.own.plus(booking.load, -1).plus(load)
            self._enter(seat)
        booking.load = load

    def _leave(self, seat: _Seat[W]) -> None:
        del self._order[bisect_left(self._order, seat.place, key=_by_load)]

    def _enter(self, seat: _Seat[W]) -> None:
        profile = seat.profile
        load_cost = seat.own.plus(seat.foreign).cost(profile.max_replies, profile.capacity_tokens)
        seat.place = (load_cost + costs.TRAFFIC_COST * seat.traffic_tokens, profile.rank)
        insort(self._order, seat, key=_by_load)

    def _halve_traffic(self) -> None:
        self._tokens_since_halving = 0
        self._order.clear()
        for seat in self._seats.values():
            seat.traffic_tokens /= 2
            self._enter(seat)
