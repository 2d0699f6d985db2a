"""Model folders, caches and a Hub on loopback, and an engine with the real probes to judge them."""

import contextlib
import json
import math
import os
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from preflight.catalog import Catalog
from preflight.core.findings import Status
from preflight.core.plugins import NotApplicable
from preflight.engine import Engine
from preflight.facts.command import Command
from preflight.facts.job import Job, Launcher, Program
from preflight.facts.python import Package, PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Arguments, Setting, Source, Training
from preflight.job.script import read_script

CONFIG = {
    "model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 2, "vocab_size": 64, "torch_dtype": "bfloat16",
}  # fmt: skip
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 9976578928\n"
WIDTHS = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "U8": 1, "I8": 1, "F8_E4M3": 1}
COMMIT = "c0ffee42" * 5
NO_HUB = "http://127.0.0.1:9"  # so that no test reaches the real one by accident


def write_shard(path, tensors):
    """A sparse safetensors file, from {name: (dtype, shape)}."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        offsets = [end, end := end + WIDTHS[dtype] * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)
    return path


def write_model(folder, shards=2, tensors=1, **config):
    """Each tensor has 1,000 parameters. Gives the shards."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text("{}")
    files = [folder / f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1)]
    names = {file: [f"model.layers.{at}.{each}.weight" for each in range(tensors)] for at, file in enumerate(files)}
    for file in files:
        write_shard(file, dict.fromkeys(names[file], ("BF16", [10, 100])))
    index = {"metadata": {}, "weight_map": {name: file.name for file in files for name in names[file]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return files


def cache_model(cache, name="org/model", ref="main"):
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs" / ref).parent.mkdir(parents=True)
    (repository / "refs" / ref).write_text(COMMIT)
    return write_model(repository / "snapshots" / COMMIT)


def engine(cwd, *, env=None, packages=None, script=None, job=None, options=None, guessed=(), given=None, **training):
    """For a Trainer's job whose every setting is certain but those in `guessed`. `cwd` is also the home."""
    catalog = Catalog()
    for name in ("model", "shape", "workload", "data", "disk", "hub_traffic", "trackers"):
        catalog.load(name, f"preflight.probes.{name}")
    for name in ("model_files", "hub", "disk"):
        catalog.load(name, f"preflight_checks.{name}")
    assert not catalog.broken
    env = {"HF_ENDPOINT": NO_HUB} | (env or {})
    training = {"uses_trainer": True, "tuning": "full", "saves_checkpoints": True} | training
    sources = {name: Source("flag") for name in training if name not in guessed} | training.pop("sources", {})
    settings = {name: Setting(training.get(name), source) for name, source in sources.items()}
    typed = {name: Setting(value, Source("flag")) for name, value in training.get("arguments", {}).items()}
    versions = {"transformers": "4.46.3"} | (packages or {})
    facts = {
        Training: Training(**training, settings=settings, given=typed),
        Job: Job(launcher=Launcher(name="torchrun"), env=env, **{"program": Program(script="train.py")} | (job or {})),
        Script: Script(path=cwd / "train.py", **script or {}),
        Command: Command(words=("torchrun", "train.py")),
        Recipe: NotApplicable("no framework"),
        Environ: Environ(variables=env, cwd=cwd, home=cwd),
        Options: options or Options(),
        PythonEnv: PythonEnv(
            executable=Path("python"), prefix=cwd, python=(3, 11), packages={n: Package(v) for n, v in versions.items()}
        ),
    }
    return Engine(catalog, facts | (given or {}), timeout=30), catalog


def script_of(cwd, code):
    """The `given` for a script that is really read."""
    (cwd / "train.py").write_text(f"from transformers import AutoConfig, AutoModel, AutoTokenizer\n{code}\n")
    job = Job(launcher=Launcher(name="python"), program=Program(script="train.py"))
    return {Script: read_script(job, Arguments(), Environ(cwd=cwd), None, math.inf)}


def read(fact, cwd, **job):
    return engine(cwd, **job)[0].get(fact)


def findings(check, cwd, **job):
    running, catalog = engine(cwd, **job)
    found = running.judge(each for each in catalog.checks if each.id == check)
    assert not any("crashed" in each.summary for each in found), found
    return found


def verdict(check, cwd, **job):
    """The check's worst finding."""
    return max(findings(check, cwd, **job), key=lambda finding: finding.status.severity)


def problems(cwd, **job):
    """The warnings and failures of all three checks."""
    found = (each for check in ("model-files", "hub", "disk") for each in findings(check, cwd, **job))
    return [(each.check, str(each.status)) for each in found if each.status in (Status.WARN, Status.FAIL)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        reply = next((reply for end, reply in self.server.replies.items() if self.path.endswith(end)), (404, {}, ""))
        if reply == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        elif reply == "trickle":
            with contextlib.suppress(OSError):
                while not self.server.over.wait(0.05):
                    self.wfile.write(b"H")
        else:
            status, headers, body = reply
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_CONNECT(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def server(replies, tls=None):
    """Answers by the end of the path with (status, headers, body), "reset" or "trickle"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.replies, http.requests, http.over = replies, [], threading.Event()
        http.url = f"{'https' if tls else 'http'}://127.0.0.1:{http.server_port}"
        if tls:
            http.socket = tls.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield http
        finally:
            http.over.set()
            http.shutdown()


def repository(size=2000):
    """The Hub's replies for a model."""
    return {
        "/config.json": (200, {}, CONFIG),
        "/revision/main": (200, {}, {"safetensors": {"parameters": {"BF16": size // 2}}}),
        "/tree/main": (200, {}, [{"path": name, "size": size} for name in ("model.safetensors", "pytorch_model.bin")]),
    }
