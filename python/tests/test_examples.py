"""The examples do what they say."""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

import pytest

PYTHON = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("name", "told", "charges"),
    [
        ("openai_agents_crash", "will not guess", "['40']"),
        ("langgraph_crash", "['charged', 'Tool call outcome unknown", "['40', '2']"),
        ("pydantic_ai_crash", "Charged: Receipt(order=17, amount=Decimal('40'))", "['40']"),
        ("mcp_server_crash", "The client got: charged 40", "['40']"),
    ],
)
def test_an_example_charges_once(name, told, charges):
    command = [sys.executable, PYTHON / "examples" / f"{name}.py"]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "killed by SIGKILL" in printed
    assert told in printed
    assert printed.endswith(f"Charges: {charges}\n")


@pytest.mark.parametrize("name", ["python", "openai-agents", "langgraph"])
def test_the_manual_runs(tmp_path, name):
    page = (PYTHON.parent / "docs" / f"{name}.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)


def test_the_readme_refunds_once_across_a_crash(tmp_path):
    page = (PYTHON.parent / "README.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    crashing = program.replace('return f"refunded', '__import__("os")._exit(9)  #')

    def run(code, directory):
        (tmp_path / directory).mkdir(exist_ok=True)
        command = [sys.executable, "-u", "-c", code]
        return subprocess.run(command, cwd=tmp_path / directory, capture_output=True, text=True)

    runs = [run(program, "finished"), run(program, "finished")]
    assert [(it.returncode, it.stdout) for it in runs] == [(0, "refunding 17\n"), (0, "")]
    runs = [run(crashing, "killed"), run(program, "killed")]
    assert [(it.returncode, it.stdout) for it in runs] == [(9, "refunding 17\n"), (1, "")]
    assert "OutcomeUnknown" in runs[1].stderr
