import re
import subprocess
import sys

from scripts.document_ops import PAGE, page


def test_the_page_of_ops_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python scripts/document_ops.py"


def test_the_examples_of_extending_run(tmp_path):
    text = PAGE.with_name("extending.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert examples
    (tmp_path / "examples.py").write_text("\n".join(examples), encoding="utf-8")
    subprocess.run([sys.executable, tmp_path / "examples.py"], check=True)
