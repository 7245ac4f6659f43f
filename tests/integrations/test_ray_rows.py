"""What Evo gives to Ray and makes of its tables, checked without starting a cluster."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import evo
from evo.backends.selection import hardware
from evo.integrations import ray_engine
from tests import clips
from tests.integrations.archives import comparable, rows_of, run_command, write_archive
from tests.tasks import exports

ray = pytest.importorskip("ray")
parquet = pytest.importorskip("pyarrow.parquet")
ON_RAY = "--ray", "auto"


class LocalDataset:
    """Stands for Ray's dataset: it records the options, and runs the actor's class here."""

    def map_batches(self, actor_class, fn_constructor_kwargs, **options):
        self.options = options
        self.actor = ray.cloudpickle.dumps((actor_class, fn_constructor_kwargs))
        return self

    def read(self, shards):
        self.shards = shards
        return self

    def iter_batches(self, **options):
        actor_class, arguments = ray.cloudpickle.loads(self.actor)
        actor = actor_class(**arguments)
        with actor._engine:
            for shard in self.shards:
                yield from actor({name: shard[name].to_numpy() for name in shard.column_names})


@pytest.fixture
def folder(tmp_path, colours, monkeypatch):
    return write_archive(tmp_path, colours, monkeypatch)


@pytest.fixture(autouse=True)
def dataset(monkeypatch):
    dataset = LocalDataset()
    monkeypatch.setattr("evo.cli.run_ray._connect", contextlib.nullcontext)
    monkeypatch.setattr(ray_engine, "local_modules", [])  # other tests' own tasks
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 1, "GPU": 1})
    monkeypatch.setattr("ray.data.from_arrow", dataset.read)
    return dataset


def test_parquet_has_the_same_rows_from_ray_and_from_a_local_run(folder):
    arguments = "--config", "evo.toml", "in", "a.mp4", "none*.jpg"
    expected = rows_of(*arguments)
    assert (len(expected), sum(row["error"] for row in expected)) == (67, 2)
    for name, flags in ("local.parquet", ()), ("ray.parquet", ON_RAY):
        run_command(*arguments, *flags, "-o", name)
        assert comparable(parquet.read_table(name).to_pylist()) == expected


def test_csv_from_ray_has_the_rows_of_a_local_run(folder):
    arguments = "--config", "evo.toml", "in", "a.mp4"
    run_command(*arguments, "-o", "local.csv")
    run_command(*arguments, *ON_RAY, "-o", "ray.csv")
    local, remote = (
        # An error quotes its path, which Ray is given in full.
        sorted((folder / name).read_text("utf-8").replace(f"{folder}/", "").splitlines())
        for name in ("local.csv", "ray.csv")
    )
    assert len(local) > 60
    assert remote == local


@pytest.mark.parametrize("export", [exports.segmenter, exports.poser])
def test_masks_and_poses_from_a_models_own_task_are_those_of_a_local_run(folder, export):
    export(folder / "yolo.onnx")
    arguments = "yolo.onnx", "in/1.png", "--backend", "onnxruntime"
    expected = rows_of(*arguments)
    assert expected[0]["value"][0]["label"] == "cat"
    assert rows_of(*arguments, *ON_RAY) == expected


def test_a_batch_of_pictures_keeps_its_own_columns_and_its_bad_rows(folder):
    engine = evo.RayEngine(folder / "m.onnx", preprocess=evo.Preprocess(), pixel_format="rgb")
    images = np.array([clips.flat((255, 0, 0)), None], object)
    columns = {"source": ["a", "b"], "frame": [7, 8], "camera": ["north", "south"]}
    columns["mask"] = [[[1, 2]], [[3, 4]]]
    batch = {name: np.array(each) for name, each in columns.items()}
    [table] = engine(batch | {"image": images, "time": np.array(["noon", "dusk"])})
    assert table["input_time"].to_pylist() == ["noon", "dusk"]
    [folders] = engine({"path": np.array(["", str(folder / "in")])})
    assert folders["error"].is_valid().to_pylist() == [True, True]
    with pytest.raises(evo.ConfigError, match="'camera' must be a numpy array"):
        engine({"path": ["a"], "camera": ["north"]}).send(None)
    engine._engine.close()
    assert table.select(list(columns)).to_pydict() == columns
    assert table["value"].to_pylist() == [{"scores": [5, 0, 0]}, None]
    assert table["error"].is_null().to_pylist() == [True, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--ray", "local"), "a running cluster's HOST:PORT"),
        ((*ON_RAY, "--annotate", "x"), "writes only rows"),
        (("--actors", "2"), "--actors needs --ray"),
    ],
)
def test_mistakes_are_caught_before_ray_is_asked(folder, flags, message):
    with pytest.raises(evo.ConfigError, match=message):
        run_command("--config", "evo.toml", "in", *flags)


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ({}, {"batch_size": None, "num_gpus": 0, "max_restarts": 3, "max_task_retries": 3}),
        ({"retries": 1}, {"max_restarts": 1, "max_task_retries": 1}),
        ({"num_gpus": 0.5}, {"batch_size": 64, "num_gpus": 0.5}),
        ({"num_gpus": 1, "batch_size": 1}, {"batch_size": 1, "num_gpus": 1}),
    ],
)
def test_the_options_that_ray_is_given(dataset, given, passed):
    evo.RayEngine.apply(dataset, "m.onnx", **given)
    assert {name: dataset.options[name] for name in passed} == passed


@pytest.mark.parametrize(("images", "videos"), [(0, 9), (41, 9), (1000, 9), (1000, 300), (200, 0)])
def test_shards_joined_to_a_batch_size_never_share_two_videos(images, videos):
    from evo.cli.run_ray import _make_shards

    inputs = SimpleNamespace(
        images=[Path(f"{number}.png") for number in range(images)],
        videos={f"{number}.mp4": Path(f"{number}.mp4") for number in range(videos)},
        unmatched=[],
    )
    shards = [shard["source"].to_pylist() for shard in _make_shards(inputs)]
    assert sum(map(len, shards)) == images + videos
    batch_size, task = max(map(len, shards)), []
    for shard in shards:
        task = shard if len(task) >= batch_size else task + shard
        assert sum(name.endswith(".mp4") for name in task) <= 1


@pytest.mark.parametrize(
    ("ids", "masks", "backends", "shown"),
    [
        ([], {}, ["CUDA", "CUDA"], []),
        (["1"], {"CUDA_VISIBLE_DEVICES": "1"}, ["CUDA", "OpenVINO"], [0]),
        (["3", "2"], {"CUDA_VISIBLE_DEVICES": "3,2"}, ["CUDA", "CUDA"], [0, 1]),
        (["GPU-8f"], {"CUDA_VISIBLE_DEVICES": "GPU-8f"}, ["TensorRT"], [0]),
        (["1"], {"ZE_AFFINITY_MASK": "1"}, ["CUDA", "OpenVINO"], [1]),
        # Ray was told to set no variable, so the node's own is still there, or there is none.
        (["3"], {"CUDA_VISIBLE_DEVICES": "2,3"}, ["CUDA", "CUDA"], [1]),
        (["1"], {}, ["CUDA", "CUDA"], [1]),
        # These drivers list every card, whatever Ray has set.
        (["1"], {"CUDA_VISIBLE_DEVICES": "1"}, ["DirectML", "DirectML"], [1]),
        (["1"], {"ZE_AFFINITY_MASK": "1"}, ["OpenVINO", "OpenVINO"], [1]),
        (["GPU-8f"], {"CUDA_VISIBLE_DEVICES": "GPU-8f"}, ["DirectML", "DirectML"], []),
    ],
)
def test_an_actor_lists_only_the_gpus_that_ray_gave_it(monkeypatch, ids, masks, backends, shown):
    def list_all(kind):
        assert hardware.VISIBLE not in os.environ
        return [SimpleNamespace(backend=name) for name in backends]

    monkeypatch.setattr(hardware, "list_hardware", list_all)
    monkeypatch.setattr(os, "environ", {hardware.VISIBLE: "0", **masks})
    ray_engine._show_only_gpus(ids)
    assert os.environ[hardware.VISIBLE] == ",".join(map(str, shown))
