"""An order in which each step comes whole from one of several members, as a strategy chooses.

The members are the datasets of `mix_batches`, or the buckets of a bucket order. An epoch is planned
as a table of picks. A pick is usually one step of one member. If a member ends with a short step,
its last two steps form a single pick. The place at which those two are cut depends on the number of
ranks, and joining them keeps every saved position valid on any number of ranks.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.randomness import Rng
from anyloader._orders.blocks import Recent
from anyloader._orders.strategies import Menu, Strategy
from anyloader._orders.sub_schedules import SubSchedule, members_identity, substitute_within
from anyloader.sampler._batching import Rows
from anyloader.sampler.orders import Schedule, Setting, Step

# An array of picks has a column for each, and these four rows: its number of samples, its number of
# steps, and the member's own epoch and position at which it starts.
_SAMPLES, _STEPS, _EPOCH, _POSITION = range(4)


class _Picks(NamedTuple):
    """The picks of one epoch. These are memory views, which give plain ints faster than arrays."""

    member: memoryview
    own_epoch: memoryview
    own_position: memoryview
    starts: memoryview  # Each pick's position in the epoch, followed by the epoch's end.
    first_steps: memoryview  # The same, counted in steps and not in samples.
    used: np.ndarray  # How many picks each member has had by the end of this epoch.


class BatchInterleave(Schedule):
    """Interleaves the steps of `members`. `steps` cuts an endless strategy into epochs."""

    def __init__(
        self,
        setting: Setting,
        members: Sequence[SubSchedule],
        names: Sequence[str],
        strategy: Strategy,
        steps: int | None = None,
    ) -> None:
        super().__init__(setting)
        self._members, self._strategy = members, strategy
        self.endless = strategy.endless and steps is None
        batches = np.array([member.schedule.steps(0) for member in members], np.int64)
        self._menu = Menu(
            names, batches, steps or int(batches.sum()), setting.seed, setting.shuffle
        )
        self._tables = Recent()
        self._has_equal_epochs = strategy.endless or (
            type(strategy).__module__ == Strategy.__module__
            and all(_epochs_are_equal(member.schedule) for member in members)
        )

    def identity(self) -> dict[str, Any]:
        batchings = [member.schedule.setting.batching for member in self._members]
        identity = {
            "order": f"batches by {type(self._strategy).__name__}",
            "shuffle": self.setting.shuffle,
            "global_batch_size": ",".join(dict.fromkeys(str(each.size) for each in batchings)),
            "drop_last": self.setting.batching.last_batch == "drop",
            "part_orders": members_identity(self._members),
            "choices": digest(np.asarray(self._table(0).member), [each.size for each in batchings]),
        }
        # Last steps are not joined here, so positions depend on where they are cut.
        if self._strategy.endless:
            cuts = (_member_picks(member.schedule, 0, False)[_SAMPLES] for member in self._members)
            identity["short_batches"] = digest(*cuts)
        return identity

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        member, own_epoch, position = self._find(self._table(epoch), start)
        return member.indices(own_epoch, position, position + stop - start)

    def samples(self, epoch: int) -> int:
        return self._table(epoch).starts[-1]

    def steps(self, epoch: int) -> int:
        return self._table(0 if self._has_equal_epochs else epoch).first_steps[-1]

    def locate(self, epoch: int, step: int) -> tuple[int, int]:
        if self._has_equal_epochs:
            return super().locate(epoch, step)
        while step >= (steps := self.steps(epoch)):
            epoch, step = epoch + 1, step - steps
        return epoch, step

    def position(self, epoch: int, step: int) -> int:
        table = self._table(epoch)
        pick = bisect_right(table.first_steps, step) - 1
        position = table.starts[pick]
        if step > table.first_steps[pick] and (first := self.step(epoch, position)):
            position += first.samples
        return position

    def step(self, epoch: int, position: int) -> Step | None:
        table = self._table(epoch)
        if position >= table.starts[-1]:
            return None
        member, own_epoch, position = self._find(table, position)
        step = member.schedule.step(own_epoch, position)
        assert step is not None
        return Step(step.samples, step.width, member.choices.over(step.choices))

    def check(self, epoch: int, position: int) -> None:
        table = self._table(epoch)
        current = bisect_right(table.starts, position) - 1
        for pick in current + np.unique(table.member[current:], return_index=True)[1]:
            member, *own = self._find(table, max(table.starts[pick], position))
            try:
                member.schedule.check(*own)
            except ValueError as error:
                raise ValueError(f"In {member.name}, {error}") from None

    def read_ahead(self, epoch: int, position: int, rows: Rows) -> None:
        member, own_epoch, position = self._find(self._table(epoch), position)
        member.schedule.read_ahead(own_epoch, position, rows)

    def substitute(self, index: int, rng: Rng) -> int:
        return substitute_within(self._members, index, rng)

    def _find(self, table: _Picks, position: int) -> tuple[SubSchedule, int, int]:
        """The member at a position, and the member's own epoch and position there."""
        pick = bisect_right(table.starts, position) - 1
        own = table.own_position[pick] + position - table.starts[pick]
        return self._members[table.member[pick]], table.own_epoch[pick], own

    def _table(self, epoch: int) -> _Picks:
        return self._tables.fetch(self._make_table, epoch)

    def _make_table(self, epoch: int) -> _Picks:
        schedules, menu = [member.schedule for member in self._members], self._menu
        if self._strategy.endless:
            earlier = self._tables.get((epoch - 1,))
            used = earlier.used if earlier else np.asarray(self._strategy.used(menu, epoch))
            chosen, counts = self._choose(menu, epoch)
            own = list(map(_endless_picks, schedules, used.tolist(), counts.tolist()))
        else:
            own = [_member_picks(schedule, epoch, True) for schedule in schedules]
            menu = menu._replace(batches=np.array([each.shape[1] for each in own], np.int64))
            used = np.zeros_like(menu.batches)
            chosen, counts = self._choose(menu, epoch)
        picks = np.empty((4, len(chosen)), np.int64)
        picks[:, np.argsort(chosen, kind="stable")] = np.concatenate(
            [np.empty((4, 0), np.int64), *(t[:, :n] for t, n in zip(own, counts, strict=True))], 1
        )
        starts, first_steps = np.pad(np.cumsum(picks[:_EPOCH], 1), ((0, 0), (1, 0)))
        columns = (chosen, picks[_EPOCH], picks[_POSITION], starts, first_steps)
        return _Picks._make([*(np.array(each).data for each in columns), used + counts])

    def _choose(self, menu: Menu, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Ask the strategy for the member of each pick. Also returns each member's total."""
        chosen, members = np.asarray(self._strategy.choose(menu, epoch), np.int64), len(menu.names)
        if chosen.ndim == 1 and ((chosen >= 0) & (chosen < members)).all():
            counts = np.bincount(chosen, minlength=members)
            endless = self._strategy.endless
            if len(chosen) == menu.steps if endless else (counts <= menu.batches).all():
                return chosen, counts
        raise ValueError(
            f"{type(self._strategy).__name__}.choose must give numbers from 0 to {members - 1}: "
            "menu.steps of them if it is endless, and otherwise each at most menu.batches times."
        )

    def _pick_sizes(self, epoch: int) -> np.ndarray:
        """The samples and the steps in each pick of an epoch, as an array (2, picks)."""
        table = self._table(epoch)
        return np.diff([table.starts, table.first_steps])


def _epochs_are_equal(schedule: Schedule) -> bool:
    """Whether every epoch has the same number of steps."""
    if isinstance(schedule, BatchInterleave):
        return schedule._has_equal_epochs
    return type(schedule).locate is Schedule.locate


def _member_picks(schedule: Schedule, epoch: int, join_tail: bool) -> np.ndarray:
    """The picks in one epoch of a member, as an array (4, picks).

    With `join_tail`, a short last step is joined to the step before it.
    """
    total, steps = schedule.samples(epoch), schedule.steps(epoch)
    batching = schedule.setting.batching
    if join_tail and isinstance(schedule, BatchInterleave):
        samples, counts = schedule._pick_sizes(epoch)
        starts = np.cumsum(samples) - samples
    else:
        starts = np.arange(steps) * batching.size
        for step in range(max(steps - 1, 0) if schedule._has_equal_steps else 0, steps):
            starts[step] = schedule.position(epoch, step)
        last = schedule.step(epoch, int(starts[-1])) if steps else None
        end = starts[-1] + last.samples if last else 0
        counts = np.ones(steps, np.int64)
        if join_tail and steps > 1 and batching.last_batch != "drop" and total % batching.size:
            starts, counts = starts[:-1], counts[:-1]
            counts[-1] = 2
        samples = np.diff(starts, append=end)
    return np.stack([samples, counts, np.full_like(starts, epoch), starts])


def _endless_picks(schedule: Schedule, used: int, wanted: int) -> np.ndarray:
    """At least `wanted` picks of a member, which follow the `used` ones that it has had.

    When the member runs out, its next epoch begins.
    """
    first, skip = schedule.locate(0, used)
    if schedule._has_equal_steps:
        once = _member_picks(schedule, first, False)
        ahead, steps = np.divmod(skip + np.arange(wanted), once.shape[1])
        picks = once[:, steps]
        picks[_EPOCH] += ahead
        return picks
    epochs, pieces, have = count(first), [np.empty((4, 0), np.int64)], -skip
    while have < wanted:
        pieces.append(_member_picks(schedule, next(epochs), False))
        have += pieces[-1].shape[1]
    return np.concatenate(pieces, 1)[:, skip:]
