"""Seeded damage to the bytes of a file."""

_SYNTAX = [b'"', b"'", b"\n", b",", b"\t", b"[", b"{", b"\0", b"\xff", b"-1e999", b"\\", b"\\ud83d", b"NaN"]


def mangled(data, rng, reach):
    """The bytes cut short, with up to `reach` of them lost or zeroed, with stray syntax, or with noise."""
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, reach)]
        case 2:
            data[at : at + reach] = bytes(len(data[at : at + reach]))
        case 3:
            data[at:at] = rng.choice(_SYNTAX)
        case 4:
            for _ in range(rng.randint(1, 8)):
                data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)
