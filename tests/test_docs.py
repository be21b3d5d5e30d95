import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, code_blocks, run_python
from PIL import Image

from hyper_parameters import FLAGS
from trainkit.commands.command_line import meaning

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def flag_row(name):
    flag = FLAGS.declared[name]
    default = f"`{flag.default}`" if flag.default != "" else ""
    commands, text = flag.commands.replace(" ", ", "), meaning(flag).replace("<", r"\<")
    return f"| `--{name}` | {default} | {commands} | {'yes' * flag.affects_result} | {text} |"


def test_the_flag_reference_is_in_step_with_the_flags():
    lines = (ROOT / "docs/flags.md").read_text().splitlines()
    assert [line for line in lines if line.startswith("| `--")] == list(
        map(flag_row, FLAGS.declared)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_in_the_docs_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for line in re.findall(r"cifar10_train\.py(.*)", text.replace("\\\n", "")):
        assert set(re.findall(r" --(\w+)", line)) <= {*FLAGS, "help", "brightness"}, line


def test_the_notebook_example_runs_twice_in_one_process():
    cells = "\n".join(code_blocks("python.md", "python"))
    output = run_python(cells + cells).out
    first, second = re.findall(r"accuracy: ([\d.]+)", output)
    assert first == second and float(first) > 0.5
    assert output.count("logits: (None, 10)") == 2


def test_the_export_examples_run_without_this_project(trained, command):
    shutil.copytree(trained, "logs_a")
    Image.fromarray(np.uint8(np.indices((50, 70)).sum(axis=0) * 9)).save("cat.jpg")
    for kind, path in [
        ("saved_model", "model"),
        ("tflite", "model.tflite"),
        ("onnx", "model.onnx"),
    ]:
        command("export", version="a", format=kind, output=path)
    label = command("predict", "cat.jpg", version="a").rows[0]["label"]
    code = "\n".join(code_blocks("export.md", "python"))
    check = "import sys; assert 'trainkit' not in sys.modules"
    assert run_python(f"{code}\n{check}").out.split() == [label] * 3
