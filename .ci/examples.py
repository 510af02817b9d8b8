"""Run every notebook, and the Python examples of each documentation page, in an empty working directory."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).resolve().parent.parent

for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
    if code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)):
        with tempfile.TemporaryDirectory() as working_directory:
            process = subprocess.run(
                [sys.executable, "-c", code], cwd=working_directory, capture_output=True, text=True
            )
        if process.returncode:
            raise SystemExit(f"The examples of {page.name} failed:\n{process.stderr}")
        print("ran", page.name)

for path in sorted(ROOT.glob("training/notebooks/*.ipynb")):
    with tempfile.TemporaryDirectory() as working_directory:
        nbclient.execute(nbformat.read(path, as_version=4), cwd=working_directory)
    print("ran", path.name)
