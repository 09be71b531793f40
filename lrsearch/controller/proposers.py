"""Ways to come up with a round's candidates."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lrsearch.config.dimensions import MAX_BRANCHES, check_width
from lrsearch.controller.space import Candidate, Space
from lrsearch.core.errors import StudyError
from lrsearch.core.records import Objective, Round, Values


@dataclass(frozen=True)
class Context:
    """What a user's proposer or selector may go by. One that keeps no state of its own resumes.

    Attributes:
        round: The round's number, from 1.
        progress: The share of the run that is done.
        width: How many candidates per parent the budget suggests.
        rounds: The records of all earlier rounds.
        random: A generator seeded for this round.
        defaults: The task's own value of each optimizer setting.
        objective: The monitored column, and which way is better.
    """

    round: int
    progress: float
    width: int
    rounds: Sequence[Round]
    random: random.Random
    defaults: Values
    objective: Objective


Proposer = Callable[[Space, Sequence[Candidate], Context], list[Candidate]]


def one_at_a_time(space: Space, parents: Sequence[Candidate], context: Context) -> list[Candidate]:
    """Each move of each dimension, with the others left as the parent has them."""
    return [
        space.moved(parent, {name: value})
        for parent in parents
        for name in space.movable
        for value in space.moves(name, parent.values[name], context.width)
        if name == "lr" or value != parent.values[name]
    ]


def grid(space: Space, parents: Sequence[Candidate], context: Context) -> list[Candidate]:
    """Every combination of moves."""
    candidates = []
    for parent in parents:
        moves = [space.moves(name, parent.values[name], context.width) for name in space.movable]
        check_width(math.prod(map(len, moves)), ("search", "candidates"))
        for chosen in itertools.product(*moves):
            candidates.append(space.moved(parent, dict(zip(space.movable, chosen, strict=True))))
    return candidates


def refill(size: int, donors: int) -> Proposer:
    """Population-based training: changed copies of the best `donors` bring it back to `size`."""

    def propose(space: Space, parents: Sequence[Candidate], context: Context) -> list[Candidate]:
        members, is_first_round = list(parents), parents[0].parent is None
        best = itertools.cycle(parents if is_first_round else parents[:donors])
        for number, donor in zip(range(size - len(parents)), best, strict=False):
            changes = {}
            for name in space.movable:
                moves = space.moves(name, own := donor.values[name])
                changes[name] = context.random.choice([v for v in moves if v != own] or moves)
            if is_first_round:  # start spread out: 3x, 1/3x, 9x, ...
                changes["lr"] = donor.values["lr"] * 3.0 ** ((number // 2 + 1) * (-1) ** number)
            members.append(space.moved(donor, changes))
        return members

    return propose


def from_user(function: Callable[[Values, Context], Iterable[Mapping[str, Any]]]) -> Proposer:
    def propose(space: Space, parents: Sequence[Candidate], context: Context) -> list[Candidate]:
        candidates = []
        for parent in parents:
            proposed = function(context.defaults | parent.values, context) or ()
            for changes in itertools.islice(proposed, MAX_BRANCHES + 1):
                candidates.append(space.moved(parent, checked(changes, "proposer")))
        if not candidates:
            raise StudyError.at(("search", "proposer"), "returned no candidate")
        return candidates

    return propose


def checked(changes: Any, key: str) -> Mapping[str, Any]:
    """The changes that a user's function returned, if they are any."""
    if not isinstance(changes, Mapping):
        message = f"must give mappings of values, such as {{'lr': 0.1}}, not {changes!r:.60}"
        raise StudyError.at(("search", key), message)
    if not changes.get("lr", 1) > 0:
        raise StudyError.at(("search", key), f"gave the rate {changes['lr']!r}; it must be above 0")
    return changes
