"""The subjects' folders import each other, so cycles are ruled out module by module."""

from graphlib import TopologicalSorter

import grimp


def test_the_checks_have_no_import_cycle():
    graph = grimp.build_graph("preflight", cache_dir=None)
    modules = graph.find_descendants("preflight.checks")
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert set(TopologicalSorter(imports).static_order()) == modules
