"""A process's memory as Linux counts it. psutil does not give the peak."""

import re
from pathlib import Path
from typing import Literal


def memory_bytes(field: Literal["VmRSS", "VmHWM"], pid: int | Literal["self"] = "self") -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
