"""Rules about the source that import-linter cannot express."""

import ast
from pathlib import Path

import pytest

import stepwatch

SOURCE = Path(stepwatch.__file__).parent
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}
ATTRIBUTES = [
    (name, ast.unparse(node.value), node)
    for name, tree in TREES.items()
    for node in ast.walk(tree)
    if isinstance(node, ast.Attribute)
]


def files_that_use(*attributes):
    return {name for name, _, node in ATTRIBUTES if node.attr in attributes}


def test_only_the_engine_moves_the_clock():
    movers = ("advance", "begin_at", "finish_epoch", "load_state_dict")
    writers = {
        name
        for name, owner, node in ATTRIBUTES
        if owner.endswith("clock") and (isinstance(node.ctx, ast.Store) or node.attr in movers)
    }
    assert writers == {"engine/engine.py", "engine/step_sequence.py", "engine/saved_state.py"}


def test_only_the_update_object_unscales_clips_and_scales_the_rate():
    changes = ("unscale_", "clip_grad_norm_", "forget_overflow", "apply_factor")
    found = {
        name for name, owner, node in ATTRIBUTES if node.attr in changes and owner != "accelerator"
    }
    assert found == {"backends/torch/update.py"}


def test_only_three_files_look_at_the_stack():
    """Each says why there is no other way."""
    allowed = {"hosts/common/adapter.py", "utils/misplaced.py", "backends/torch/state/rng.py"}
    assert files_that_use("f_back", "f_locals") == allowed


@pytest.mark.slow
def test_no_file_uses_the_private_names_of_another():
    def defined(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                yield node.target.id

    own = {name: set(defined(tree)) for name, tree in TREES.items()}
    ours = set().union(*own.values())
    # Objects of the frameworks happen to have private attributes of these names too.
    foreign = {"_parameters", "_buffers", "_modules", "_scale", "_device", "_network", "_values"}
    foreign |= {"_replace", "_results", "_snapshot", "_handle", "_asdict", "_version"}
    foreign |= {"_stage", "_stages"}
    trespasses = [
        f"{name}: {owner}.{node.attr}"
        for name, owner, node in ATTRIBUTES
        if node.attr.startswith("_") and not node.attr.startswith("__")
        if owner != "super()" and node.attr in ours - own[name] - foreign
    ]
    assert not trespasses, "\n".join(trespasses)
