"""No module of Evo imports itself through others, even for annotations or inside a function."""

import graphlib

import grimp


def test_imports_form_no_circle():
    graph = grimp.build_graph("evo", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules
