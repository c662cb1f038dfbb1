"""The direction of imports, and the confinement of private Avalanche and timm names to the compatibility modules."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch
from avalanche.training.templates import SupervisedTemplate

import avalanche_esn_muc

PACKAGE = avalanche_esn_muc.__name__
ROOT = Path(avalanche_esn_muc.__file__).parent
MODULES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in sorted(ROOT.rglob("*.py"))}

# A component may import only components of later layers.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"runs"},
    {"benchmarks"},
    {"evaluation"},
    {"serialization"},
    {"registry"},
    {"esn", "muc"},
    {"training"},
    {"models"},
    {"data"},
    {"utils"},
]
LAYER_INDICES = {component: index for index, layer in enumerate(LAYERS) for component in layer}
COMPAT_MODULES = {"avalanche": "utils/avalanche_compat.py", "timm": "models/timm_compat.py"}
# Private by their spelling, but defined by torch or by the standard library.
ALLOWED_PREFIXES = ("_foreach_", "_forward_", "_version", "_reorder_linear_weight", "_linear_pointwise")
NAMED_TUPLE_METHODS = {"_make", "_asdict", "_replace", "_fields"}


def list_imports(path):
    """Return the qualified name of everything that the module at `path` imports, including inside functions."""
    names = []
    for node in ast.walk(MODULES[path]):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join([PACKAGE, *Path(path).parts[:-1]]))
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def list_attributes(path, context):
    nodes = ast.walk(MODULES[path])
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, context)}


def list_definitions(path):
    functions = {node.name for node in ast.walk(MODULES[path]) if isinstance(node, ast.FunctionDef)}
    return functions | list_attributes(path, ast.Store)


def test_imports_point_to_lower_layers():
    violations = []
    for path in MODULES:
        source = Path(path).parts[0].removesuffix(".py")
        for name in list_imports(path):
            package, target, *_ = [*name.split("."), "__init__"]
            if package == PACKAGE and target not in (source, "__version__"):
                target_index = LAYER_INDICES.get(target, LAYER_INDICES["__init__"])
                if target_index <= LAYER_INDICES[source]:
                    violations.append((path, name))
    assert violations == []


@pytest.mark.parametrize("library", COMPAT_MODULES)
def test_private_names_are_imported_by_compat_module_only(library):
    importers = {
        path
        for path in MODULES
        for name in list_imports(path)
        if name.startswith(f"{library}.") and any(map(is_private, name.split(".")))
    }
    assert importers <= {COMPAT_MODULES[library]}


def test_private_attributes_of_other_libraries_are_read_by_compat_modules_only():
    paths = MODULES.keys() - COMPAT_MODULES.values()
    known_names = NAMED_TUPLE_METHODS.union(*map(list_definitions, paths))
    violations = [
        (path, name)
        for path in paths
        for name in list_attributes(path, ast.Load) - known_names
        if is_private(name) and not name.startswith(ALLOWED_PREFIXES)
    ]
    assert violations == []


def test_private_template_members_are_overridden_by_compat_module_only():
    model = torch.nn.Linear(1, 1)
    template = SupervisedTemplate(model=model, optimizer=torch.optim.SGD(model.parameters()))
    private_names = set(filter(is_private, dir(template)))
    assert {path for path in MODULES if list_definitions(path) & private_names} == {COMPAT_MODULES["avalanche"]}
