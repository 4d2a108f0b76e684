from graphlib import TopologicalSorter

import grimp


def test_no_module_of_the_checks_imports_itself_through_others():
    graph = grimp.build_graph("preflight", cache_dir=None)
    modules = graph.find_descendants("preflight.checks")
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert set(TopologicalSorter(imports).static_order()) == modules
