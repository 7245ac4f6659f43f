"""Draw railroad.html from the parser itself: `make diagram`."""

from pathlib import Path

from pyparsing.diagram import railroad_to_html, to_railroad

from evo.descriptors.grammar import DEVICES, RUN_MODE


def draw():
    diagrams = {each.name: each for rule in (DEVICES, RUN_MODE) for each in to_railroad(rule)}
    return railroad_to_html(list(diagrams.values()))


if __name__ == "__main__":
    Path(__file__).with_name("railroad.html").write_text(draw(), encoding="utf-8")
