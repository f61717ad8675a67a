"""Escapes control characters, so that untrusted text cannot act on a terminal."""

# The C0 controls but tab and line feed, DEL, and the C1 controls. Every terminal escape sequence starts with one.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def escape_controls(text: str) -> str:
    """Writes each control character as `\\xNN`. It needs no state, so text may be escaped in pieces as it streams."""
    return text.translate(_ESCAPES)


def escape_line(text: str) -> str:
    """Escapes line feeds too, so that the text cannot forge a line of its own."""
    return escape_controls(text).replace("\n", "\\n")
