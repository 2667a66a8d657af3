from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch.config.loading import load_config
from tests.compression.helpers import Seen, network, same, train, zeros
from tests.support import toy

THEIRS = """
version: 1.0
prune_stage:
  run_type: train
  pruning_modifiers:
    MagnitudePruningModifier:
      targets: ['re:.*weight']
      init_sparsity: 0.25
      final_sparsity: 0.75
      update_scheduler: linear
      start: 0.1
      end: 0.5
      update: 0.2
      leave_enabled: false
  distillation_modifiers:
    OutputDistillationModifier:
      targets: ['0']
      comparison: square_head
      start: 0
      end: -1
      offload_layer_output: true
  quant_modifiers:
    QuantizationModifier:
      start: '0.6'
      config_groups:
        group_0:
          targets: ['0']
          weights: {num_bits: 8, type: int, symmetric: true, strategy: channel}
          input_activations: {num_bits: 8, type: int, strategy: token, dynamic: true}
        group_1:
          targets: ['2']
          weights: {num_bits: 4, strategy: group, group_size: 16}
"""
OURS = """
- magnitude_pruning_modifier:
    {init_sparsity: 0.25, final_sparsity: 0.75, update_scheduler: linear,
     start: 1, end: 5, update: 2}
- output_distillation_modifier: {targets: 0, comparison: normalized_mse}
- quantization_modifier: {targets: 0, start: 6}
- quantization_modifier: {targets: 2, start: 6, scheme: W4A16, group_size: 16}
"""


def test_both_layouts_train_alike_and_run_json_builds_the_recipe_again(run_dir):
    def run(recipe):
        seen = Seen(lambda run: zeros(run.model[0].weight))
        compression = sw.Compression(recipe, teacher=network(seed=3))
        model = train(run_dir, None, 8, callbacks=[compression, seen])
        assert seen.values == [0, 128, 128, 256, 384, 384, 384, 384]
        return model

    Path("recipe.yaml").write_text(THEIRS)
    first = run("recipe.yaml")
    (described,) = (e for e in toy.manifest(run_dir)["config"]["callbacks"] if "compression" in e)
    assert same(run(described["compression"]["recipe"]), first)
    assert same(run(OURS), first)


def test_one_of_several_stages():
    recipe = {
        "first_stage": {"obcq_modifiers": {"SparseGPTModifier": {"sparsity": 0.5}}},
        "second_stage": {"q_modifiers": {"QuantizationModifier": {"scheme": {"W4A16": ["a"]}}}},
    }
    (modifier,) = sw.Compression(recipe, stage="second").recipe.modifiers
    assert (modifier.scheme, modifier.targets) == ("W4A16", ["a"])
    with pytest.raises(sw.ConfigError, match="choose one of the stages first, second"):
        sw.Compression(recipe)
    with pytest.raises(sw.ConfigError, match="stepwatch has no SparseGPTModifier"):
        sw.Compression(recipe, stage="first_stage")


class Shrink(sw.Modifier):
    factor: float

    def on_start(self, run):
        for weight in self.weights(run).values():
            weight.data *= self.factor


def test_a_modifier_of_the_users_own_by_its_import_path(run_dir):
    model = train(run_dir, [{f"{__name__}:Shrink": {"factor": 0, "targets": "2"}}], 0)
    assert (zeros(model[0].weight), zeros(model[2].weight)) == (0, 256)


def pruning(fields):
    return f"a_stage:\n  a_modifiers:\n    MagnitudePruningModifier:\n      {{{fields}}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "has no modifier"),
        ("- magnitude_pruning\n", ":1: .*did you mean 'magnitude_pruning_modifier'"),
        ("- os:abort\n", "not a subclass of stepwatch.Modifier"),
        ("- !!python/object/apply:os.abort []\n", ":1: not valid YAML"),
        ("\n- constant_pruning_modifier: {start: 0.5}", ":2: .*did you mean '0.5ep'"),
        (
            "\n- constant_pruning_modifier: {start: 5, end: 2}",
            r"end: must not be before start \(5\)",
        ),
        ("\n- constant_pruning_modifier: {update: 0}", "update: must be above zero"),
        ("\n- constant_pruning_modifier: {targets: 're:('}", "not a regular expression"),
        (pruning("final_sparsity: 0.5"), ":3: .*end: this argument is required"),
        (pruning("final_sparsity: 90, end: 1"), ":4: .*less than or equal to 1"),
        (pruning("final_sparsity: eval(1/2), end: 1"), "valid number"),
        (pruning("update_scheduler: calc(exit())"), "never evaluated"),
        (pruning("mask_structure: '4:2'"), "N of M kept"),
        (pruning("mask_structure: '2:4', final_sparsity: 0.9"), "imply 0.5, not 0.9"),
        (pruning("scheduler_args: {exponent: 2}"), "scheduler_args.exponent: unknown argument"),
        ("a_stage:\n  modifiers: {}\n", ":2: .*expected '<group>_modifiers:'"),
        (THEIRS.replace("dynamic: true", "dynamic: false"), ":29: .*takes True here, not False"),
        (THEIRS.replace("type: int, sym", "type: float, sym"), "takes 'int' here"),
        (THEIRS.replace("{num_bits: 4", "{numbits: 4"), "did you mean 'num_bits'"),
        (THEIRS.replace("input_activations", "input_activation"), "did you mean 'input_act"),
        (THEIRS.replace(", group_size: 16", ""), "needs a group_size"),
        (THEIRS.replace("square_head", "inner_product"), "should be 'kl_divergence'"),
    ],
)
def test_faults_name_their_line_and_cause(text, message):
    with pytest.raises(sw.ConfigError, match=message):
        sw.Compression(text)


def test_a_recipe_inside_a_configuration_keeps_its_lines():
    text = "callbacks:\n compression:\n  recipe:\n  - quantization_modifier:\n     sheme: 1"
    Path("stepwatch.yaml").write_text(text)
    with pytest.raises(sw.ConfigError, match=r"stepwatch.yaml:5: .*did you mean 'scheme'"):
        load_config("stepwatch.yaml")
