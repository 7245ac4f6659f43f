"""No module of Evo imports itself through others, even for annotations or inside a function."""

import graphlib

import grimp

# The imports that still close a circle.
KNOWN = {
    ("evo.backends.native.model_check", "evo.backends.native"),
    ("evo.backends.native.store", "evo.backends.native.build"),
    ("evo.backends.selection.auto_timing", "evo.backends.selection.auto"),
    ("evo.compiler.codegen.vectors", "evo.compiler.codegen.builder"),
    ("evo.scheduling.observer", "evo.scheduling.bindings"),
    ("evo.scheduling.request", "evo.scheduling.bindings"),
    ("evo.scheduling.request", "evo.scheduling.window"),
    ("evo.serving.inference", "evo.serving.service"),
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
