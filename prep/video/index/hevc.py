"""HEVC's headers, as far as the reference picture set (ITU-T H.265, 7.3).

Every picture lists all those that the decoder must still hold, and one that leaves the list is never used
again. We read these lists to learn which packets can be skipped. The NAL type is not enough for that, because
phones mark even the B-frames that nothing uses as references.
"""

from typing import NamedTuple

Deltas = tuple[int, ...]  # distances in showing order: those before from near to far, then those after


class Bits:
    """The fields of a header. Reading past its end is a `ValueError`."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    @classmethod
    def of_unit(cls, unit: bytes | memoryview) -> "Bits":
        return cls(bytes(unit[2:]).replace(b"\0\0\3", b"\0\0"))

    def take(self, count: int) -> int:
        self._left -= count
        field = self._value >> self._left
        self._value -= field << self._left
        return field

    def number(self, most: int = 2**32) -> int:
        """An Exp-Golomb code."""
        number = self.take(2 * (self._left - self._value.bit_length()) + 1) - 1
        if number > most:
            raise ValueError(number)
        return number

    def skip_numbers(self, count: int) -> None:
        for _ in range(count):
            self.number()


class Picture(NamedTuple):
    looks_ahead: bool  # it comes after a picture that is shown later
    shown: bool
    order: int  # its place in showing order, modulo `period`
    period: int
    holds: Deltas | None  # None when it has long-term references, or none at all


class _Sequence(NamedTuple):
    separate_planes: bool
    order_bits: int
    sets: list[Deltas]
    long_term: int | None  # how many long-term candidates it lists; None if there may be no such pictures


class Headers:
    """The parameter sets seen so far. A header that cannot be read raises `ValueError` or `LookupError`."""

    def __init__(self) -> None:
        self._sequences: dict[int, _Sequence] = {}
        self._pictures: dict[int, tuple[int, int, int]] = {}  # sequence, has output flag, extra bits

    def add(self, kind: int, unit: bytes | memoryview) -> None:
        bits = Bits.of_unit(unit)
        if kind == 33:
            self._add_sequence(bits)
        elif kind == 34:
            number, sequence, _ = bits.number(), bits.number(), bits.take(1)
            self._pictures[number] = sequence, bits.take(1), bits.take(3)

    def _add_sequence(self, bits: Bits) -> None:
        layers = bits.take(8) >> 1 & 7
        bits.take(96)
        present = [bits.take(2) for _ in range(8 if layers else 0)][:layers]
        bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
        number = bits.number()
        self._sequences.pop(number, None)
        separate_planes = bits.number() == 3 and bool(bits.take(1))
        bits.skip_numbers(2)
        bits.skip_numbers(4 * bits.take(1) + 2)  # the crop, and bit depths
        order_bits = bits.number(12) + 4
        bits.skip_numbers(3 * (1 + layers * bits.take(1)) + 6)  # buffering, and block sizes
        if bits.take(1) and bits.take(1):
            _skip_scaling_lists(bits)
        if bits.take(3) & 1:  # raw blocks
            bits.take(8)
            bits.skip_numbers(2)
            bits.take(1)
        sets: list[Deltas] = []
        for _ in range(bits.number(64)):
            sets.append(_reference_set(bits, sets, in_slice=False))
        long_term = bits.number() if bits.take(1) else None
        self._sequences[number] = _Sequence(separate_planes, order_bits, sets, long_term)

    def picture(self, kind: int, unit: bytes | memoryview) -> Picture:
        """From a picture's first slice."""
        bits = Bits.of_unit(unit[:48])
        if not bits.take(1):
            raise ValueError("not a first slice")
        bits.take(kind >= 16)
        number, has_output_flag, extra_bits = self._pictures[bits.number()]
        separate_planes, order_bits, sets, long_term = self._sequences[number]
        bits.take(extra_bits)
        bits.number(2)
        shown = not has_output_flag or bool(bits.take(1))
        if kind in (19, 20):
            return Picture(False, shown, 0, 1 << order_bits, None)
        bits.take(2 * separate_planes)
        order = bits.take(order_bits)
        if bits.take(1):
            holds = sets[bits.take((len(sets) - 1).bit_length())]
        else:
            holds = _reference_set(bits, sets, in_slice=True)
        looks_ahead = bool(holds) and holds[-1] > 0
        if long_term is not None and ((long_term and bits.number()) or bits.number()):
            holds = ()
        return Picture(looks_ahead, shown, order, 1 << order_bits, holds or None)


def _skip_scaling_lists(bits: Bits) -> None:
    for coefficients, matrices in ((16, 6), (64, 6), (65, 6), (65, 2)):
        for _ in range(matrices):
            bits.skip_numbers(coefficients if bits.take(1) else 1)


def _reference_set(bits: Bits, earlier: list[Deltas], *, in_slice: bool) -> Deltas:
    deltas = []
    if earlier and bits.take(1):  # another set, shifted
        base = earlier[-1 - (bits.number() if in_slice else 0)]
        shift = (1 - 2 * bits.take(1)) * (bits.number() + 1)
        deltas = [delta + shift for delta in (*base, 0) if bits.take(1) or bits.take(1)]
        return tuple(sorted(filter(None, deltas), key=lambda delta: (delta > 0, abs(delta))))
    for sign, count in ((-1, bits.number(16)), (1, bits.number(16))):
        delta = 0
        for _ in range(count):
            delta += sign * (bits.number() + 1)
            bits.take(1)
            deltas.append(delta)
    return tuple(deltas)
