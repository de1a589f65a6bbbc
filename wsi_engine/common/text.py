"""Making users' text, above all the names of files, safe to show; and hashing it."""

import hashlib


def printable(text: str) -> str:
    """A file's name may hold line breaks or a terminal's control codes; show them, rather than obey them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def encodable(text: str) -> str:
    """Spell out the bytes of a file's name that are not Unicode."""
    return text.encode(errors="backslashreplace").decode()


def digest(facts: object) -> str:
    """A SHA-256 of strings, numbers and containers of them, which is the same in every process."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
