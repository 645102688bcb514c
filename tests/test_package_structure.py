"""Limits on the source tree that import-linter's contracts do not express."""

from collections import Counter
from graphlib import TopologicalSorter

import grimp
import pytest

MAX_MODULES_PER_PACKAGE = 20


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("panurge", "panurge_models", exclude_type_checking_imports=True, cache_dir=None)


def test_modules_have_no_import_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # raises CycleError on a cycle


def test_no_package_has_too_many_modules(graph):
    packages = {module.rpartition(".")[0] for module in graph.modules}
    module_counts = Counter(module.rpartition(".")[0] for module in graph.modules - packages)
    assert {package: count for package, count in module_counts.items() if count > MAX_MODULES_PER_PACKAGE} == {}
