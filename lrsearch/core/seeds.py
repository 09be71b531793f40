"""Seeds derived from names, so that no random state ever has to be saved."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on all of `parts`, the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest)
