"""No module of Evo imports itself through others, even for annotations or inside a function."""

import graphlib

import grimp

# The imports that still close a circle.
KNOWN = {
}


def test_imports_form_no_circle():
    graph = grimp.build_graph("evo", cache_dir=None)
    imports = {
        module: {
            imported
            for imported in graph.find_modules_directly_imported_by(module)
            if (module, imported) not in KNOWN
        }
        for module in graph.modules
    }
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules
