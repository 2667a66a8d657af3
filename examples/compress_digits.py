"""Prunes a digit classifier to 90% and quantizes it to int8, beside pruning it in one shot.

Needs scikit-learn for the data, and stepwatch[torchao].
"""

import argparse
import copy
import gzip
import io

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw

RECIPE = """
- magnitude_pruning_modifier: {final_sparsity: 0.9, apply_globally: true, end: 0.5dur, update: 20}
- quantization_modifier: {scheme: W8A8, start: 0.8dur}
"""


def make_model():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def train(model, data, name, callbacks=()):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(data, batch_size=64, shuffle=True)
    with sw.Watch(model, optimizer, callbacks=list(callbacks), run_name=name, sinks=[]) as watch:
        for images, labels in watch.batches(loader, epochs=20):
            watch.backward(nn.functional.cross_entropy(model(images), labels))
            watch.step()
    return watch.run_dir


def prune_in_one_shot(model):
    weights = [(layer, "weight") for layer in model if isinstance(layer, nn.Linear)]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=0.9)
    for layer, name in weights:
        prune.remove(layer, name)


def show(name, model, held_out):
    images, labels = held_out.tensors
    accuracy = (model(images).argmax(1) == labels).float().mean()
    weights = [layer.weight.dequantize() for layer in model if isinstance(layer, nn.Linear)]
    zeros = torch.cat([each.flatten() == 0 for each in weights]).float().mean()
    torch.save(model.state_dict(), file := io.BytesIO())
    sizes = (len(each) / 1000 for each in (file.getvalue(), gzip.compress(file.getvalue())))
    print(
        f"| {name} | {accuracy:.1%} | {zeros:.1%} | {next(sizes):.0f} kB | {next(sizes):.0f} kB |"
    )


def main(seed):
    torch.manual_seed(seed)
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    parts = train_test_split(range(len(labels)), test_size=0.3, stratify=labels, random_state=0)
    data, held_out = (TensorDataset(images[part], labels[part]) for part in parts)

    dense = make_model()
    train(dense, data, "digits-dense")
    one_shot, gradual = copy.deepcopy(dense), copy.deepcopy(dense)
    prune_in_one_shot(one_shot)
    callbacks = [sw.Compression(RECIPE), sw.CompressionMonitor(every=20)]
    run_dir = train(gradual, data, "digits-compressed", callbacks)
    train(dense, data, "digits-dense-longer")  # As many steps as the compressed model has had.

    # Loading takes torch and torchao, and no stepwatch.
    reloaded = make_model()
    reloaded.load_state_dict(torch.load(run_dir / "artifacts/quantized_model.pt"), assign=True)

    print("| Model | Held-out accuracy | Zeros | On disk | Gzipped |\n|---|---|---|---|---|")
    with torch.no_grad():
        show("Dense", dense, held_out)
        show("Pruned in one shot", one_shot, held_out)
        show("Pruned gradually, then int8", reloaded, held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
