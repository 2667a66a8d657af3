"""A MindSpore model on a made-up task. Kill it and start it again: it goes on where it was."""

import mindspore as ms
import numpy as np
from mindspore import nn

import stepwatch as sw


def dataset(size, seed):
    points = np.random.default_rng(seed).standard_normal((size, 2), np.float32)
    is_inside = (np.square(points).sum(1) < 1.4).astype(np.int32)
    return ms.dataset.NumpySlicesDataset((points, is_inside)).batch(64)


ms.set_seed(0)
network = nn.SequentialCell(nn.Dense(2, 32), nn.Tanh(), nn.Dense(32, 2))
optimizer = nn.Adam(network.trainable_params(), 0.05)
model = ms.train.Model(network, nn.CrossEntropyLoss(), optimizer, metrics={"accuracy"})

sw.attach(model, callbacks=[sw.CheckpointSaver(), sw.Preemption()])
model.fit(3, dataset(2048, seed=0), dataset(512, seed=1))
