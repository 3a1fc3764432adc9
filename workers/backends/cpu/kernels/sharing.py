"""How threads divide a kernel's work."""

from lockstep.workers.backends.cpu.native.compiler import subroutine


@subroutine
def share(part: int, parts: int, total: int) -> tuple[int, int]:
    """Return the start and the end of one of `parts` even runs of `total`."""
    return total * part // parts, total * (part + 1) // parts
