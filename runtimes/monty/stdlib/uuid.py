"""Random and name-based UUIDs."""

import hashlib as _hashlib
import os as _os


class UUID:
    _tc_is_text = True

    def __init__(self, hex):
        digits = hex.removeprefix("urn:").removeprefix("uuid:").strip("{}").replace("-", "")
        if len(digits) != 32:
            raise ValueError("badly formed hexadecimal UUID string")
        self.int = int(digits, 16)
        self.hex = digits.lower()
        self.bytes = bytes.fromhex(digits)
        self.version = int(digits[12], 16) if self.hex[16] in "89ab" else None

    def __str__(self):
        text = self.hex
        return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"

    def __repr__(self):
        return f"UUID('{self}')"

    def __eq__(self, other):
        return isinstance(other, UUID) and self.int == other.int

    def __hash__(self):
        return hash(self.int)


NAMESPACE_DNS = UUID("6ba7b810-9dad-11d1-80b4-00c04fd430c8")
NAMESPACE_URL = UUID("6ba7b811-9dad-11d1-80b4-00c04fd430c8")


def _versioned(text, version):
    variant = "89ab"[int(text[16], 16) % 4]
    return UUID(f"{text[:12]}{version}{text[13:16]}{variant}{text[17:32]}")


def uuid4():
    return _versioned(_os.urandom(16).hex(), 4)


def uuid5(namespace, name):
    data = name.encode() if isinstance(name, str) else name
    return _versioned(_hashlib.sha1(namespace.bytes + data).hexdigest(), 5)
