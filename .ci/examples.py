"""Runs the docs' examples that need neither a GPU nor torch. Their fences are marked `runnable`."""

import re
import subprocess
import sys
from pathlib import Path

examples = [
    match
    for page in sys.argv[1:]
    for match in re.finditer(r"^```(sh|python) runnable\n(.*?)^```", Path(page).read_text(), re.DOTALL | re.MULTILINE)
]
for example in examples:
    command = ["bash", "-euo", "pipefail", "-c"] if example[1] == "sh" else [sys.executable, "-c"]
    subprocess.run([*command, example[2]], check=True, stdout=subprocess.DEVNULL, timeout=120)
print(f"ran {len(examples)} examples from the docs")
sys.exit(not examples)
