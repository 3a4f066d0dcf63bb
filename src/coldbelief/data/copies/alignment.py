"""Whether the spots of two fingerprints line up. Points are complex numbers, and pairs run along the first axis."""

from typing import NamedTuple

import numpy as np

from coldbelief.data.copies.fingerprints import MARGIN, unit

MIN_SPOTS = 10
_MIN_SHARE = 0.3  # Of the spots where the images overlap, so that a shared caption or frame is not enough.
_N_GUESSES = 12
_MAX_ZOOM, _MAX_SKEW = 3, 0.25


class _Map(NamedTuple):
    """An affine map: ``turn`` rotates and zooms, and ``skew`` stretches."""

    turn: np.ndarray
    skew: np.ndarray
    shift: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.turn * points + self.skew * points.conj() + self.shift


def spots_line_up(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of records, whether one affine map takes enough spots of the first to like spots of the second."""
    likeness = unit(first["patterns"]) @ unit(second["patterns"]).mT
    partners, agree, mirror = _best_guess(first, second, likeness)
    result = agree.sum(1) >= 4
    first, second, likeness, partners, agree, mirror = (
        array[result] for array in (first, second, likeness, partners, agree, mirror)
    )
    (places, arrows), (targets, target_arrows) = _spots(first, mirror), _spots(second)
    is_like = (likeness > 0.5) & ((first["mirrored"] ^ mirror)[..., None] == second["mirrored"][:, None])

    chosen = np.take_along_axis(targets, partners, 1)
    guessed = agree
    for tolerance in (8.0, 4.0):
        agree = guessed & (abs(_fit(places, chosen, agree, 0.05)(places) - chosen) < tolerance)
    # Once the map is roughly known, a spot's partner is the nearest one like it, and need not be the most alike.
    for tolerance in (3, 2, 1.5, 1):
        move = _fit(places, np.take_along_axis(targets, partners, 1), agree, 0.01)
        is_possible = is_like & _near((move.turn * arrows)[..., None], target_arrows[:, None], 0.5)
        distances = np.where(is_possible, abs(move(places)[..., None] - targets[:, None]), np.inf)
        partners, agree = distances.argmin(2), distances.min(2) < tolerance * abs(move.turn).clip(1)

    zoom = abs(move.turn)
    is_plausible = (zoom > 1 / _MAX_ZOOM) & (zoom < _MAX_ZOOM) & (abs(move.skew) < _MAX_SKEW * zoom)
    back = _fit(move(places), places, arrows != 0, 0.01)
    n_shared = np.minimum(_n_in_view(move, places, arrows, second), _n_in_view(back, targets, target_arrows, first))
    result[result] = is_plausible[:, 0] & (agree.sum(1) >= np.maximum(MIN_SPOTS, _MIN_SHARE * n_shared))
    return result


def _best_guess(first: np.ndarray, second: np.ndarray, likeness: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each spot's most alike partner, which of these matches agree with the best-supported one, and if that mirrors.

    One match is enough to guess the whole map, since spots have a size, a direction and a handedness.
    """
    pair, partners, strength = np.arange(len(first))[:, None], likeness.argmax(2), (likeness.max(2) - 0.6).clip(0)
    mirror = first["mirrored"] ^ second["mirrored"][pair, partners]
    places, arrows = _spots(first, mirror)
    targets, target_arrows = (array[pair, partners] for array in _spots(second))
    turns = target_arrows / np.where(arrows == 0, 1, arrows)

    guesses = pair, np.argsort(-strength, axis=1, kind="stable")[:, :_N_GUESSES], None
    steps, target_steps = places[:, None] - places[guesses], targets[:, None] - targets[guesses]
    agree = (strength > 0)[:, None] & (mirror[:, None] == mirror[guesses])
    agree &= _near(turns[:, None], turns[guesses], 0.5) & _near(turns[guesses] * steps, target_steps, 0.3)
    best = pair[:, 0], (agree * strength[:, None] ** 2).sum(2).argmax(1)
    return partners, agree[best], mirror[guesses][best]


def _spots(records: np.ndarray, mirror: np.ndarray | bool = False) -> tuple[np.ndarray, ...]:
    fields = (records[name].astype(np.float32).view(np.complex64)[..., 0] for name in ("places", "arrows"))
    return tuple(np.where(mirror, numbers.conj(), numbers) for numbers in fields)


def _near(values: np.ndarray, references: np.ndarray, share: float) -> np.ndarray:
    return abs(values - references) <= share * abs(references)


def _fit(points: np.ndarray, targets: np.ndarray, used: np.ndarray, stiffness: float) -> _Map:
    """Least squares on the used points. ``stiffness`` penalises skew, which a few points leave open."""
    weights = (used / used.sum(1, keepdims=True).clip(1)).astype(np.float32)

    def mean(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(1, keepdims=True)

    centre, target_centre = mean(points), mean(targets)
    u, v = points - centre, targets - target_centre
    spread, elongation, direct = mean(abs(u) ** 2) + 1e-3, mean(u * u), mean(v * u.conj())
    skew = (spread * mean(v * u) - direct * elongation) / ((1 + stiffness) * spread**2 - abs(elongation) ** 2)
    turn = (direct - skew * elongation.conj()) / spread
    return _Map(turn, skew, target_centre - turn * centre - skew * centre.conj())


def _n_in_view(move: _Map, places: np.ndarray, arrows: np.ndarray, other: np.ndarray) -> np.ndarray:
    """How many spots the other image could show: large enough there, and not too near its edge."""
    places, sizes, half = move(places), abs(move.turn * arrows), other["shape"] / 2
    room = np.minimum(half[:, :1] - abs(places.real), half[:, 1:] - abs(places.imag))
    return ((sizes > 1.15) & (room > MARGIN * sizes)).sum(1)
