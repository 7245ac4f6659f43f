import numpy as np
import pytest

import evo
from evo._util.tensors import TensorSpec
from evo.tasks.task import ModelInfo

ANIMALS = "ant", "bee", "sea lion"
WITH_GAP = "ant", "bee", "2", "sea lion"


def labels_of(path, text, classes=None, encoding="utf-8"):
    """Return the labels that a detector with this many classes, if known, gets from a file."""
    path.write_bytes(text.encode(encoding))
    shape = (1, 300, 6) if classes is None else (1, 4 + classes, 2100)
    model = ModelInfo([TensorSpec("y", shape, np.dtype("f"))])
    return evo.Detect("yolov8", labels=path).bind(model).labels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("suffix", "text", "expected"),
    [
        ("txt", "ant\r\n bee \r\nsea lion\r\n\r\n", ANIMALS),
        ("txt", "0 ant\n1 bee\n2 sea lion", ANIMALS),
        ("txt", "# animals\n0  ant\n\n3\tsea lion\n1: bee\n", WITH_GAP),
        ("csv", 'id,name\n0,ant\n1,bee\n3,"sea lion"\n,\n', WITH_GAP),
        ("csv", '"0","ant"\n"1","bee"\n"2","sea lion"', ANIMALS),
        ("txt", '"0";"ant";\n"1";"bee";\n"2";"sea lion";', ANIMALS),
        ("csv", "sep=;\nAnimals;;\n;Name;Class ID\n;bee;1\n;ant;0.0\n;sea lion;2", ANIMALS),
        ("csv", ",id,colour,label\n0,3,grey,sea lion\n1,0,red,ant\n2,1,,bee", WITH_GAP),
        ("csv", "name,count\nant,2\nbee,0\nsea lion,1", ANIMALS),
        ("tsv", "0\tant\n1\tbee\n2\tsea lion", ANIMALS),
        ("csv", 'label\n"ant"\nbee\nsea lion', ANIMALS),
        ("csv", "ant, bee, sea lion", ANIMALS),
        ("csv", '0,"ant, emmet"\n1,"12"" bee"', ("ant, emmet", '12" bee')),
        ("txt", "0,ant, emmet\n1,bee", ("ant, emmet", "bee")),
        ("txt", "{0: 'ant',\n 1: 'bee',\n 2: 'sea lion'}", ANIMALS),
        ("json", '["ant", "bee", "sea lion"]', ANIMALS),
        ("json", '{"3": "sea lion", "0": "ant", "1": "bee"}', WITH_GAP),
        ("json", '{"ant": 0, "sea lion": 2, "bee": 1}', ANIMALS),
        ("json", '{"depth": 3, "id2label": {"0": "ant", "1": "bee", "2": "sea lion"}}', ANIMALS),
        ("yaml", "nc: 3\nnames: [ant, bee, sea lion]", ANIMALS),
        ("yml", "path: ..\nnames:\n  0: ant\n  1: bee\n  3: sea lion\n", WITH_GAP),
        ("txt", "car\n3 wheeler\n4 wheeler", ("car", "3 wheeler", "4 wheeler")),
        ("txt", "2 wheeler\n3 wheeler\n4 wheeler", ("2 wheeler", "3 wheeler", "4 wheeler")),
        ("txt", "0 kg\n5 kg\n9 kg", ("0 kg", "5 kg", "9 kg")),
        ("txt", "0\n2\n1", ("0", "2", "1")),
        ("txt", "[none]\nant\nbee", ("[none]", "ant", "bee")),
    ],
)
def test_label_files(tmp_path, suffix, text, expected, encoding):
    for classes in None, len(expected):
        assert labels_of(tmp_path / f"labels.{suffix}", text, classes, encoding) == expected


def test_the_number_of_classes_settles_what_leading_numbers_mean(tmp_path):
    path, lines = tmp_path / "labels.txt", ("1 seater", "2 wheeler", "4 door")
    assert labels_of(path, "\n".join(lines), 3) == lines
    assert labels_of(path, "\n".join(lines), 5) == ("0", "seater", "wheeler", "3", "door")
    with pytest.warns(evo.EvoWarning, match="add a line for class 0"):
        assert labels_of(path, "\n".join(lines)) == lines
    assert labels_of(path, "0 stars\n1 star\n5 stars", 3) == ("0 stars", "1 star", "5 stars")
    model = ModelInfo([TensorSpec("y", (1, 3), np.dtype("f"))])
    assert evo.Classify(labels=path).bind(model).labels == ("0 stars", "1 star", "5 stars")


def test_the_number_of_classes_settles_a_tables_first_row(tmp_path):
    path = tmp_path / "labels.csv"
    assert labels_of(path, "1,ant\n2,bee\n3,sea lion", 3) == ANIMALS
    assert labels_of(path, "1,ant\n2,bee\n3,sea lion", 4) == ("0", *ANIMALS)
    with pytest.warns(evo.EvoWarning, match="numbers its classes from 1"):
        labels_of(path, "1,ant\n2,bee")
    assert labels_of(path, "name\ndate\ntotal", 3) == ("name", "date", "total")


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "names: [yes, no]", "class 0 is True, not text; write it in quotes"),
        ("yaml", "train: images", "under the key 'names'"),
        ("json", '["ant",', "not valid JSON"),
        ("json", '{"1": "ant", "01": "bee"}', "class 1 has two labels"),
        ("json", '{"999999999": "ant"}', "above the limit"),
        ("txt", "names:\n  0: ant", "ending .yaml"),
        ("csv", "0,n01,ant\n1,n02,bee", "line 1 has 3 cells.*Head its column 'label'"),
        ("csv", "id,name\n0,ant\n1,bee, honey bee", "line 3 has 3 cells"),
        ("csv", "0,ant\n1,\n2,cat", "line 2.*has no label"),
        ("csv", "0,ant\n1,bee\nTotal,2", "line 3 has 'Total' in place of a class number"),
        ("csv", "#N/A,ant\n1,bee\n2,cat", "or class 0 without its number"),
        ("csv", "0,ant\n0,bee", "class 0 has two labels"),
        ("csv", '0,ant\n1,"bee\n2,cat\n', "a quote is left open"),
        ("pbtxt", "item {\n id: 1\n name: 'ant'\n}", "TensorFlow label map"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, suffix, text, message):
    with pytest.raises(evo.ConfigError, match=f"labels.{suffix}.*{message}"):
        labels_of(tmp_path / f"labels.{suffix}", text)
