import subprocess
import sys
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "samples/yolov5_repvgg"


def cells(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0]: row[1:] for row in rows if row}


def test_the_exact_steps_keep_the_accuracy_and_the_readme_has_their_counts():
    printed = subprocess.run([sys.executable, SAMPLE / "table.py"], check=True, capture_output=True, text=True).stdout
    steps = dict(list(cells(printed).items())[2:])
    assert len(steps) == 5
    ((ap50, _),) = {tuple(row[-2:]) for row in steps.values()}
    assert float(ap50) > 0.7
    assert steps["Caffe, in OpenCV"][:3] == steps["Lowered for NNIE"][:3]
    stated = cells((SAMPLE / "README.md").read_text("utf-8"))
    assert {name: stated[name][:3] for name in steps} == {name: row[:3] for name, row in steps.items()}
