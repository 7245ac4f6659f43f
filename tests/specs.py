"""Between what users write and the specs and engines that Evo works with."""

from evo.config.schema import read_config
from evo.config.writing import config_text
from evo.engine.hosted import HostedEngine
from evo.engine.spec import DEFAULT_RUNTIME, EngineSpec
from evo.models.spec import TaskSpec


def hosted(engine):
    """Returns an open Engine as the server and cameras see it."""
    view = HostedEngine.__new__(HostedEngine)
    view._core, view.keeps_open = engine._core, engine
    return view


def written(task, folder, **settings):
    """Returns the text of a config whose engine has this class of task."""
    spec = EngineSpec("resnet18", postprocess=TaskSpec(task, settings))
    return config_text(spec, DEFAULT_RUNTIME, folder, "main")


def built(spec):
    """Returns the task that a spec names, with only the arguments that it states."""
    return spec.postprocess.task(**spec.postprocess.settings)


def task_in(config):
    return built(read_config(config).only)
