"""The hub's own client, against a small hub on the loopback interface."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.model.foreign import ANSWERS, write_onnx
from tests.support.processes import wsi_engine
from wsi_engine.errors import ModelError
from wsi_engine.model import load_model, weights
from wsi_engine.model.convert.importer import import_model
from wsi_engine.model.hub import hub_repository


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        history = self.server.repositories.get(name, {})
        commit = next(reversed(history), None) if revision == "main" else revision
        content = history.get(commit, {}).get(file)
        is_gated = name == "MahmoodLab/UNI2-h"
        self.send_response(401 if is_gated else 404 if content is None else 200)
        if commit in history:
            self.send_header("X-Repo-Commit", commit)
        if content is None:
            problem = "Entry" if commit in history else "Revision" if history else "Repo"
            self.send_header("X-Error-Code", "GatedRepo" if is_gated else f"{problem}NotFound")
        else:
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.repositories, self.requests = home, {}, []

    def push(self, name, folder):
        history = self.repositories.setdefault(name, {})
        commit = str(len(history) + 1) * 40
        history[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return commit

    def call(self, *arguments, offline="0"):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.home / "hf")}
        return wsi_engine(
            *arguments, env=environment | {"NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": offline}, cwd=self.home
        )


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_model_is_fetched_once_and_changes_only_when_asked(hub, colour_model, slide, tmp_path):
    first = hub.push("lab/colours", colour_model)
    done = hub.call("run", slide, "--model", "lab/colours", "--json")
    assert json.loads(done.stdout)["label"] == "invasive"
    assert "fetching it from the Hugging Face hub" in done.stderr
    assert all(path.startswith("/lab/colours/") for path in hub.requests)

    second = hub.push("lab/colours", colour_model)
    hub.requests.clear()
    shown = json.loads(hub.call("models", "lab/colours", "--json").stdout)
    assert (shown["model"], shown["sha256"]) == (f"hf://lab/colours@{first}", load_model(colour_model).sha256)
    assert not hub.requests
    assert json.loads(hub.call("models", "lab/colours@main", "--json").stdout)["model"].endswith(second)


def test_weights_beside_the_graph_are_fetched_and_served(hub, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MAX_GRAPH_BYTES", 2000)
    model = import_model(write_onnx(tmp_path / "a.onnx"), tmp_path / "large", ANSWERS | {"mpp": 8}).model
    hub.push("lab/large", model.folder)
    summary = json.loads(hub.call("run", slide, "--model", "lab/large", "--json").stdout)
    assert (summary["status"], summary["model"]["sha256"]) == ("ok", model.sha256)
    assert any(path.endswith(model.weights_path.name) for path in hub.requests)


def test_import_by_hub_name(hub, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    write_onnx(source / "model.onnx", external=True)
    config = {"num_classes": 3, "class_names": list("abc"), "patch_size_pixels": 16, "spacing_um_px": 1}
    (source / "config.json").write_text(json.dumps(config | {"transform": [{"name": "ToTensor"}]}))
    (source / "torchscript_model.pt").write_bytes(b"not wanted")
    commit = hub.push("lab/foreign.v1", source)
    done = hub.call("models", "import", "lab/foreign.v1", "-o", "out", "--lesions", "a", "--carcinoma", "none")
    assert done.returncode == 0, done.stderr
    assert load_model(tmp_path / "out").card.description == f"Imported from hf://lab/foreign.v1@{commit}."
    assert not any("torchscript" in path for path in hub.requests)
    assert "no card.json" in (error := hub.call("models", "lab/foreign.v1").stderr)
    assert "models import" in error


@pytest.mark.parametrize(("offline", "cause"), [("0", "HTTP status 404"), ("1", "offline mode")])
def test_an_unknown_name_and_no_network(hub, offline, cause):
    done = hub.call("models", "lab/missing", offline=offline)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("Error: lab/missing: is no folder here, and the hub")
    assert cause in done.stderr


def test_a_gated_encoder_says_how_to_get_access(hub, slide):
    done = hub.call("embed", slide, "--model", "uni2-h")
    assert done.returncode == 2
    assert "is gated. Ask for access at https://huggingface.co/MahmoodLab/UNI2-h" in done.stderr
    assert "HF_TOKEN" in done.stderr


@pytest.mark.parametrize(
    "name", ["brest", "models/typo", "./lab/typo", "a/b/c", "/lab/x", "~/x", "lab/x/", "lab/x.onnx"]
)
def test_what_may_be_a_path_never_goes_to_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert hub_repository(name) is None
    with pytest.raises(ModelError, match="no such model"):
        load_model(name)


def test_the_scheme_settles_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert hub_repository("hf://models/x@v1").pinned_name == "hf://models/x@v1"
    with pytest.raises(ModelError, match="OWNER/NAME"):
        hub_repository("hf://x")
