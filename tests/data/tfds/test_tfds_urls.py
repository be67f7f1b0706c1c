import functools
import http.server
import os
import shutil
import threading

import numpy as np
import pytest

import expkit
from expkit.data import tfds
from expkit.storage import cache
from tests.data.batches import evaluate
from tests.data.tfds_fixture import write_tfds
from tests.runs_on_disk import BLANK, assert_same_run


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`, and yields its URL and the paths that have been fetched."""
    fetched = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.extend([self.path] if self.command == "GET" else [])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", fetched
        running.shutdown()


def images(data_dir, name="toy"):
    return evaluate(tfds(name, data_dir=data_dir), batch_size=6)["image"]


@pytest.mark.slow
def test_a_url_gives_the_same_examples_and_follows_a_change(tmp_path, server, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (url, fetched), local = server, tmp_path / "my data"
    write_tfds(local, "toy", {"train": 6}, (4, 4, 1), 3, shards=2)
    first = images(local)
    np.testing.assert_array_equal(images(f"{url}/my%20data/"), first)
    np.testing.assert_array_equal(images(f"file://{local}"), first)
    fetched.clear()
    monkeypatch.setenv("EXPKIT_CACHE_GIB", "0")  # The copy is in use, so it outlasts this.
    cache.write("notes", "any", b"")
    tfds("toy:1.0.0", data_dir=f"{url}/my%20data")
    assert fetched and not any("tfrecord" in path for path in fetched)

    shutil.rmtree(local)
    for file in write_tfds(local, "toy", {"train": 6}, (4, 4, 1), 3, shards=2, seed=1).iterdir():
        os.utime(file, (1e9, 1e9))
    np.testing.assert_array_equal(images(f"{url}/my%20data"), second := images(local))
    assert not np.array_equal(second, first)


def test_a_wrong_url_is_named(server):
    with pytest.raises(expkit.UsageError, match="/nowhere has no prepared 'toy'"):
        images(f"{server[0]}/nowhere")
    with pytest.raises(expkit.UsageError, match="Protocol not known: nonsense"):
        images("nonsense://data")


@pytest.mark.slow
def test_a_run_from_a_url_equals_one_from_the_disk(workdir, server):
    write_tfds(workdir / "data", "toy", {"train": 4}, (8, 8, 3), 2)
    bindings = ["import tests.data.glance", "Experiment.task = @task.glance", "Experiment.train_data = @dataset.tfds"]
    bindings += ["dataset.tfds.name = 'toy'", "Experiment.batch_size = 2", "Experiment.train_steps = 2"]
    for run, place in {"local": "data", "remote": f"{server[0]}/data"}.items():
        expkit.run(BLANK, [*bindings, f"dataset.tfds.data_dir = {place!r}"], "train", run)
    assert_same_run("remote", "local")
