import ctypes
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.colour_model import write_colour_model
from tests.support.processes import wsi_engine
from wsi_engine.backends import compile_if_possible, driver, open_backend
from wsi_engine.backends import torch as torch_device
from wsi_engine.backends.gpu import open_torch
from wsi_engine.errors import BackendError, ModelError, UsageError
from wsi_engine.model import load_model


def choose(model, name):
    return open_backend(model.reference, model.sha256, name)


@pytest.fixture
def bare_driver(no_gpu, monkeypatch):
    """A machine with GPUs, but neither TensorRT nor a PyTorch that can use them."""
    monkeypatch.setattr(driver, "count_gpus", lambda: 2)
    monkeypatch.setitem(sys.modules, "tensorrt", None)


def test_without_a_gpu_auto_says_why_and_imports_nothing_for_one(no_gpu, colour_model):
    script = (
        "import sys; from wsi_engine.backends import *; from wsi_engine.model import load_model\n"
        "model = load_model(sys.argv[1]); choice = open_backend(model.reference, model.sha256, 'auto')\n"
        "print(choice.backend.name, choice.reason, compile_if_possible(model))\n"
        "print({'torch', 'tensorrt', 'cuda', 'onnx', 'wsi_engine.backends.batching'} & set(sys.modules))"
    )
    lines = subprocess.check_output([sys.executable, "-c", script, colour_model], text=True).splitlines()
    assert lines[0].startswith("onnx on the CPU, since") and "NVIDIA" in lines[0] and lines[0].endswith("None")
    assert lines[1] == "set()"


def test_without_a_driver_tensorrt_is_a_wrong_call(no_gpu, colour_model, slide, tmp_path):
    run = ("run", slide, "-o", tmp_path / "out", "--model", colour_model)
    for arguments in (("compile", colour_model), (*run, "--backend", "tensorrt"), (*run, "--scheduler", "gpus")):
        result = wsi_engine(*arguments)
        assert result.returncode == 2
        assert result.stderr.startswith("Error: No GPU can be used") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(("status", "count", "words"), [(100, 0, "sees no GPU"), (803, 0, "error 803"), (0, 3, None)])
def test_the_driver_is_asked_for_its_gpus(status, count, words, monkeypatch):
    def give_count(pointer):
        pointer._obj.value = count
        return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuInit=lambda _: status, cuDeviceGetCount=give_count))
    if words:
        with pytest.raises(driver.NoGpuError, match=words):
            driver.count_gpus()
    else:
        assert driver.count_gpus() == count


def test_all_the_models_of_a_run_stay_loaded(tmp_path):
    models = [load_model(write_colour_model(tmp_path / str(index))) for index in range(16)]
    first, again = ([choose(model, "onnx").backend for model in models] for _ in range(2))
    assert first == again


def test_auto_takes_tensorrt_first(gpu, models):
    choice = choose(models("small"), "auto")
    assert (choice.backend.name, choice.backend.on_gpu) == ("tensorrt", True)
    assert choice.reason.endswith("in FP16 on Stand-in GPU")


def test_auto_takes_pytorch_next_which_runs_in_half_precision(bare_driver, models, monkeypatch):
    real = torch_device.TorchDevice
    monkeypatch.setattr(
        torch_device, "TorchDevice", lambda model, precision, on_gpu: real(model, precision, on_gpu=False)
    )
    choice = choose(models("small"), "auto")
    assert choice.backend.name == "torch"
    assert all(words in choice.reason for words in ("in FP16", "not TensorRT", ".[tensorrt]", "all 2 GPUs"))
    tile = [np.full((48, 64, 3), 150, np.uint8)]
    exact = open_torch(models("small"), on_gpu=False).predict(tile)
    assert 0 < np.abs(choice.backend.predict(tile) - exact).max() < 0.05


def test_auto_ends_on_the_cpu_and_says_what_would_be_faster(bare_driver, models):
    choice = choose(models("small"), "auto")
    assert choice.backend.name == "onnx"
    assert ".[tensorrt]" in choice.reason and "not PyTorch: PyTorch" in choice.reason
    assert compile_if_possible(models("small")) is None


def test_a_backend_asked_for_by_name_never_falls_back(bare_driver, models, colour_model, monkeypatch):
    with pytest.raises(BackendError, match=r"pip install '\.\[tensorrt\]'"):
        choose(models("small"), "tensorrt")
    with pytest.raises(BackendError, match="cannot use this GPU"):
        choose(models("small"), "torch")
    with pytest.raises(ModelError, match="names no network"):
        choose(load_model(colour_model), "torch")
    monkeypatch.setitem(sys.modules, torch_device.__name__, None)
    with pytest.raises(BackendError, match=r"pip install '\.\[gpu\]'"):
        choose(models("small"), "torch")


def test_tensorrt_is_not_touched_where_the_real_cuda_runtime_does_not_start(bare_driver, models, monkeypatch):
    pytest.importorskip("cuda.bindings.runtime")
    for version, words in (("11.4.0", "CUDA does not start"), ("8.6.1", "older than")):
        monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__=version))
        with pytest.raises(BackendError, match=words):
            choose(models("small"), "tensorrt")


def test_an_unknown_precision_is_a_wrong_call_even_under_auto(gpu, models, monkeypatch):
    monkeypatch.setenv("WSI_ENGINE_PRECISION", "int8")
    with pytest.raises(UsageError, match="Choose fp16 or fp32"):
        choose(models("small"), "auto")


def test_pytorch_out_of_memory_lowers_the_batch(models, monkeypatch):
    forward = torch_device.TorchDevice._forward

    def cramped(device, tiles):
        if len(tiles) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return forward(device, tiles)

    monkeypatch.setattr(torch_device.TorchDevice, "_forward", cramped)
    assert open_torch(models("small"), on_gpu=False).batch == 2
