import json
import os
import pty
import subprocess
import sys

from typer.testing import CliRunner

from tests.model.foreign import write_onnx
from tests.support.colour_model import write_colour_model
from tests.support.processes import wsi_engine
from wsi_engine.cli.app import app
from wsi_engine.model import bundled_names, load_model

WITHOUT = (
    "import sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split())); from wsi_engine.cli import main; main()"
)


def call(*arguments):
    return CliRunner().invoke(app, ["models", *map(str, arguments)], catch_exceptions=False).stdout


def without(modules, *arguments):
    command = [sys.executable, "-c", WITHOUT, modules, "models", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)


def test_the_list_needs_only_the_core():
    lines = without("onnx torch huggingface_hub", "--json").stdout.splitlines()
    assert [json.loads(line)["model"] for line in lines] == bundled_names()
    assert all(name in call() for name in bundled_names())


def test_a_description_shows_the_card_as_text(tmp_path):
    folder = write_colour_model(tmp_path, licence="mine\x1b[2J", accuracy={"on 9 new patients": 0.75})
    text = call(folder)
    assert text == call("show", folder)
    for part in ("benign (lesion), in_situ (carcinoma)", "128 x 128 px at 1 um/px", "0.75  on 9 new", r"mine\x1b[2J"):
        assert part in text
    assert json.loads(call("--json", folder)) == json.loads(call(folder, "--json"))


def test_an_onnx_import_needs_no_torch_and_names_all_that_is_missing(tmp_path):
    arguments = ["import", write_onnx(tmp_path / "a.onnx"), "-o", tmp_path / "out", "--classes", "a,b,c"]
    refused = without("torch timm huggingface_hub", *arguments)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert all(flag in refused.stderr for flag in ("--lesions", "--carcinoma", "--mpp", "--scaling"))
    arguments += ["--lesions", "none", "--mpp", "2", "--scaling", "-1..1", "--licence", "MIT"]
    assert "pip install '.[models]'" in without("onnx", *arguments).stderr
    assert "of the original graph" in without("torch timm huggingface_hub", *arguments).stdout
    assert load_model(tmp_path / "out").card.licence == "MIT"


def test_a_terminal_is_asked(tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"tumour, fat, benign\nbenign, tumour\ntumour\n0.5\nimagenet\n")
    done = wsi_engine("models", "import", write_onnx(tmp_path / "a.onnx"), "-o", tmp_path / "out", stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert "Which of tumour, fat, benign are lesions" in done.stderr
    card = load_model(tmp_path / "out").card
    assert (card.classes, card.carcinoma_classes, card.mpp) == (("fat", "benign", "tumour"), ("tumour",), 0.5)
