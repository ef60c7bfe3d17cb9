"""Times a whole process and watches its memory."""

import platform
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    private_bytes: int  # The peak of RssAnon, which leaves mapped weights out. 0 off Linux.

    def __str__(self) -> str:
        return f"{self.seconds:,.1f} s, {self.private_bytes / 1e6:,.0f} MB private"


def measure(*arguments: object) -> Cost:
    """Runs `minimal-ccd` with these arguments."""
    command = [sys.executable, "-m", "minimal_ccd", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if found := re.search(r"RssAnon:\s*(\d+) kB", status):
                    peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} ended with {process.returncode}.")
    return Cost(time.perf_counter() - start, peak)


def machine() -> str:
    import torch

    name = platform.processor()
    with suppress(OSError):
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = names[0] if names else name
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}"
