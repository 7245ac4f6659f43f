"""`evo accelerate` under the real RapidOCR and NudeNet, against the same program without it.

    .venv/packages/bin/python -m benchmarks.dropin [nudenet] [rapidocr] [cold] [start_up]

"Once compiled" skips the wait: the work that a long run would do in the background is done first.
"""

import functools
import importlib.resources
import itertools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

from PIL import Image, ImageDraw, ImageFont

from benchmarks import onnxruntime_program
from benchmarks.pairs import main, pairs, report, seconds
from evo.backends.host_cpu import has_bfloat16
from samples.photos import FOLDER, PHOTOS

PEOPLE_AND_OTHERS = [str(path) for path in (FOLDER / "astronaut.png", *PHOTOS)]
_PAUSE_S = 0.2  # in which the other side's threads stop spinning


def page(folder, number, size=(800, 600), lines=12):
    """Draw a page of Python's own manual, with lines of many lengths, and return its path."""
    paragraphs = (x for name in sorted(topics) for x in topics[name].split("\n\n") if x.isascii())
    prose = (" ".join(x.split()) for x in paragraphs if x[:1].isalpha() and x.endswith("."))
    text = [line for x in prose for line in textwrap.wrap(x, size[0] // 11)]
    image, font = Image.new("RGB", size, "white"), ImageFont.load_default(20)
    for row, line in enumerate(text[number * lines : (number + 1) * lines]):
        ImageDraw.Draw(image).text((30, 30 + 44 * row), line, "black", font)
    image.save(path := Path(folder, f"{number}-{size[0]}x{size[1]}.png"))
    return str(path)


class Program:
    """The program, running. With a cache it is under `evo accelerate`."""

    def __init__(self, package, cache=None, format="FP32", python=sys.executable):
        evo = ["-m", "evo", "accelerate", "--format", format] if cache else []
        self._process = subprocess.Popen(
            [python, *evo, onnxruntime_program.__file__, package],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"EVO_CACHE_DIR": str(cache), "ORT_DISABLE_TELEMETRY": "1"},
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.summary = self._process.communicate()[1]
        assert self._process.returncode == 0, self.summary

    def answer(self, paths):
        print(json.dumps(paths), file=self._process.stdin, flush=True)
        answers, self.seconds, *self.memory = json.loads(self._process.stdout.readline())
        return answers


def compile_ahead(package, cache, format, paths, python=sys.executable):
    """Fill a cache as a long run on these pictures would."""
    code = "import sys, benchmarks.dropin as d; d._compile_as_calls_come(*sys.argv[1:])"
    command = [python, "-c", code, package, format, *paths]
    subprocess.run(command, env=os.environ | {"EVO_CACHE_DIR": str(cache)}, check=True)


def _compile_as_calls_come(package, format, *paths):
    import evo
    from evo.backends.sizes import background, table, tally

    run, largest = evo.InferenceSession.run, {}

    def compile_and_run(session, names, feed):
        accelerator = session._InferenceSession__accelerator
        size = accelerator.sizes.size_of(feed)
        if not accelerator.sizes.find(size):
            accelerator.sizes.compile(size, stops_at_rows=True)
        largest[accelerator] = max(size, largest.get(accelerator, ()))
        return run(session, names, feed)

    evo.accelerate(format)
    evo.InferenceSession.run = compile_and_run
    table.CompiledSizes._is_due = lambda *_: False
    list(map(getattr(onnxruntime_program, package)(), paths))
    tally.Cost.has_paid_for = lambda *_: True
    background.try_to_start = lambda owner, work: work()
    for accelerator, size in largest.items():  # for the widths that these pictures do not have
        if size[0][-1] > 320:
            accelerator.plain_rows.count(size, cpu_seconds=1)


@functools.cache
def _compiled_cache(package, format="FP32"):
    cache = tempfile.mkdtemp()
    pictures = PEOPLE_AND_OTHERS[:1] if package == "nudenet" else _known_pages()
    compile_ahead(package, cache, format, pictures)
    return cache


def _known_pages():
    return [page(tempfile.gettempdir(), number) for number in range(2)]


def _compare_running(name, package, format, jobs):
    """Give each job to both programs in turn. The first is a warm-up."""
    cache = _compiled_cache(package, format)
    with Program(package, cache, format) as ours, Program(package) as plain:
        ratios, same = [], []
        for number, paths in enumerate(jobs):
            answers = []
            for program in (ours, plain)[:: 1 if number % 2 else -1]:
                time.sleep(_PAUSE_S)
                answers.append([x["class"] for found in program.answer(paths) for x in found])
            ratios.append(plain.seconds / ours.seconds)
            same += (mine == theirs for mine, theirs in itertools.zip_longest(*answers))
    report(name, ratios[1:], "x")
    files = importlib.resources.files(package).rglob("*.onnx")
    weights = sum(file.stat().st_size for file in files)
    added = ((x - y) / weights for x, y in zip(ours.memory, plain.memory, strict=True))
    print(
        f"    {sum(same)} of {len(same)} answers are the same. Added memory, as a multiple of the "
        + "weights: {:.2f} resident, {:.2f} without mapped files, {:.2f} at the peak".format(*added)
    )
    print(textwrap.indent(ours.summary, "    "), end="")


def _whole_run(package, cache, paths):
    with Program(package, cache) as program:
        program.answer(paths)


def nudenet():
    jobs = [PEOPLE_AND_OTHERS * 5] * 16
    _compare_running("NudeNet on photos, once compiled", "nudenet", "FP32", jobs)


def rapidocr():
    new_pages = [[page(tempfile.gettempdir(), number)] for number in range(2, 12)]
    for format in ("FP32", "BF16") if has_bfloat16() else ("FP32",):
        name = f"RapidOCR, {format}, once compiled"
        _compare_running(f"{name}, on the same pages", "rapidocr", format, [_known_pages()] * 6)
        _compare_running(f"{name}, on new pages of that size", "rapidocr", format, new_pages)


def cold():
    """Whole runs, start-up included. Each of Evo's has an empty cache."""
    sizes = [(800 + 32 * n, 600 + 32 * (n % 5)) for n in range(10)]
    pages = [page(tempfile.gettempdir(), 20 + number, size) for number, size in enumerate(sizes)]
    for name, package, paths in (
        ("NudeNet on 400 photos", "nudenet", PEOPLE_AND_OTHERS * 100),
        ("RapidOCR on 10 pages, each of a new size", "rapidocr", pages),
    ):
        times = []
        for number in range(3):
            caches = [tempfile.mkdtemp(), None]
            taken = {
                cache: seconds(functools.partial(_whole_run, package, cache, paths))
                for cache in caches[:: 1 if number % 2 else -1]
            }
            times.append(taken[None] / taken[caches[0]])
        report(f"{name}, from a cold cache", times, "x")


def start_up():
    """From starting the program until it has answered one picture and ended."""
    run = functools.partial(_whole_run, "nudenet", paths=PEOPLE_AND_OTHERS[:1])
    for name, cache in (
        ("a cold cache", tempfile.mkdtemp),
        ("compiled", functools.partial(_compiled_cache, "nudenet")),
    ):
        times = pairs(lambda cache=cache: run(cache()), functools.partial(run, None), 7)
        report(f"Added start-up time of NudeNet, {name}", (a - b for a, b in times), " s")


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile Evo's source
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        main(nudenet, rapidocr, cold, start_up)
