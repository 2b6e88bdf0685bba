"""Starts `tilerank serve` on loopback for a benchmark."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def started(*options: str, listen: str = "127.0.0.1:0") -> Iterator[tuple[str, "subprocess.Popen[str]"]]:
    command = [sys.executable, "-m", "tilerank.cli", "serve", "--listen", listen, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            lines = []
            for line in process.stderr:
                lines.append(line)
                if '"event": "serving"' in line:
                    break
            else:
                raise RuntimeError("".join(lines))
            yield json.loads(line)["address"], process
        finally:
            process.kill()
