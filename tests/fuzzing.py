"""Damage for files that hold JSON."""

import copy

ODD = [None, True, -1, 2, 4, 2.5, 2**70, "x", "\ud800", [], [1], {}, {"id": 2}]


def with_one_odd_value(rng, whole):
    """A copy of a JSON value, with a random part of it replaced."""
    holder, key = (root := [copy.deepcopy(whole)]), 0
    while isinstance(inner := holder[key], list | dict) and inner and rng.randrange(8):
        holder = inner
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    holder[key] = rng.choice(ODD)
    return root[0]
