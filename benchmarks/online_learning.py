"""TRL's GRPO, PPO and a GAN, each without stepwatch and with `SpikeGuard()` and `Rollback()`.

Then the policy is wrecked in mid-run. Exits non-zero if the guards change a healthy run's weights,
or miss a collapse of the reward.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import stepwatch as sw

WORDS = [f"w{index}" for index in range(28)]


def guards():
    return {"callbacks": [sw.SpikeGuard(), sw.Rollback()], "sinks": []}


@torch.no_grad()
def wreck(layer):
    """As a bad update would, without drawing from a generator."""
    layer.weight.copy_(-3 * layer.weight)


def grpo(seed, run_dir, *, wrecked_at=None, steps=200, reward="sparse", beta=0.04):
    """Returns the model, and the mean reward of the last tenth of the steps."""
    import transformers
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from trl import GRPOConfig, GRPOTrainer

    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )
    transformers.set_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, pad_token_id=0, eos_token_id=1, **sizes
    )
    draw = random.Random(seed)
    prompts = [{"prompt": " ".join(draw.choices(WORDS, k=4))} for _ in range(256)]

    def score(completions, **_):
        if reward == "sparse":
            return [float(WORDS[5] in each.split()) for each in completions]
        return [sum(word in WORDS[:8] for word in each.split()) / 3 for each in completions]

    class Wreck(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == wrecked_at:
                wreck(model.lm_head)

    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        arguments = GRPOConfig(
            folder,
            max_steps=steps,
            learning_rate=3e-3,
            lr_scheduler_type="constant",
            beta=beta,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=3,
            activation_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
            report_to=[],
            disable_tqdm=True,
            seed=seed,
        )
        trainer = GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(folder),
            reward_funcs=score,
            args=arguments,
            train_dataset=Dataset.from_list(prompts),
            processing_class=tokenizer,
            callbacks=[Wreck()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if run_dir:
            sw.attach(trainer, run_dir=run_dir, **guards())
        trainer.train()
    rewards = [each["reward"] for each in trainer.state.log_history if "reward" in each]
    return trainer.model, statistics.fmean(rewards[-steps // 10 :])


class CartPoles:
    """The classic cart-pole task, with Barto, Sutton and Anderson's constants."""

    def __init__(self, count):
        self.state, self._age = torch.rand(count, 4) / 10 - 0.05, torch.zeros(count)
        self.lengths = []

    def step(self, pushes_right):
        _, speed, angle, spin = self.state.T
        push = (20 * pushes_right - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
        turn = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos() ** 2 / 22)
        change = torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], 1)
        state, self._age = self.state + 0.02 * change, self._age + 1
        is_over = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > 0.209) | (self._age >= 200)
        self.lengths += self._age[is_over].tolist()
        self._age[is_over] = 0
        self.state = torch.where(is_over[:, None], torch.rand_like(state) / 10 - 0.05, state)
        return is_over


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


@torch.no_grad()
def rollout(agent, poles, length=48):
    seen, actions, ends = [], [], []
    for _ in range(length):
        seen.append(poles.state)
        actions.append(torch.multinomial(agent.policy(poles.state).softmax(-1), 1))
        ends.append(poles.step(actions[-1][:, 0]))
    values = agent.value(torch.stack([*seen, poles.state]))[..., 0]
    advantages, later = [], 0
    for time in reversed(range(length)):
        goes_on = 0.99 * ~ends[time]
        later = 1 + goes_on * values[time + 1] - values[time] + 0.95 * goes_on * later
        advantages.insert(0, later)
    seen, actions, advantages = torch.cat(seen), torch.cat(actions), torch.cat(advantages)
    log_odds = agent.policy(seen).log_softmax(-1).gather(1, actions)
    return seen, actions, log_odds, advantages, advantages + values[:-1].flatten()


def ppo_loss(agent, seen, actions, log_odds, advantages, returns):
    ratio = (agent.policy(seen).log_softmax(-1).gather(1, actions) - log_odds).exp()[:, 0]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    return 0.25 * F.mse_loss(agent.value(seen)[:, 0], returns) - gain


def ppo(seed, run_dir, *, wrecked_at=None, steps=800, logs_return=True):
    """Returns the agent, and the mean length of its last episodes."""
    torch.manual_seed(seed)
    agent, poles = nn.ModuleDict({"policy": mlp(4, 2), "value": mlp(4, 1)}), CartPoles(16)
    optimizer = torch.optim.Adam(agent.parameters(), 2.5e-3)
    watch = run_dir and sw.Watch(agent, optimizer, clip_norm=0.5, run_dir=run_dir, **guards())
    with watch or contextlib.nullcontext():
        for step in range(0, steps, 16):
            if step == wrecked_at:
                wreck(agent.policy[2])
            data = rollout(agent, poles)
            if watch and logs_return:
                watch.log({"episode_return": statistics.fmean(poles.lengths[-16:])})
            for rows in (each for _ in range(4) for each in torch.randperm(len(data[0])).chunk(4)):
                update(watch, optimizer, ppo_loss(agent, *(each[rows] for each in data)), agent)
    return agent, statistics.fmean(poles.lengths[-32:])


def update(watch, optimizer, loss, clipped=None):
    if watch:
        watch.backward(loss)
        watch.step()
        return
    loss.backward()
    if clipped:
        nn.utils.clip_grad_norm_(clipped.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


def gan(seed, run_dir, *, steps=600):
    """Returns both networks, and how far the samples' mean is from the data's."""
    torch.manual_seed(seed)
    nets = nn.ModuleDict({"generator": mlp(4, 2), "critic": mlp(2, 1)})
    optimizers = [torch.optim.Adam(each.parameters(), 2e-3, (0.5, 0.99)) for each in nets.values()]
    watch = run_dir and sw.Watch(nets, optimizers, run_dir=run_dir, **guards())
    with watch or contextlib.nullcontext():
        for _ in range(steps // 2):
            real, fake = 2 + 0.3 * torch.randn(32, 2), nets.generator(torch.randn(32, 4))
            judged = F.softplus(-nets.critic(real)) + F.softplus(nets.critic(fake.detach()))
            update(watch, optimizers[1], judged.mean())
            nets.critic.requires_grad_(False)
            update(watch, optimizers[0], F.softplus(-nets.critic(fake)).mean())
            nets.critic.requires_grad_(True)
    return nets, (nets.generator(torch.randn(1000, 4)).mean(0) - 2).norm().item()


HEALTHY = {
    "GRPO, reward of 0 or 1": (grpo, {}),
    "GRPO, the same without KL": (grpo, {"beta": 0.0}),
    "GRPO, graded reward": (grpo, {"reward": "graded"}),
    "PPO": (ppo, {}),
    "PPO, return not logged": (ppo, {"logs_return": False}),
    "GAN": (gan, {}),
}
# With a KL penalty, a wrecked GRPO policy often finds its way back by itself.
WRECKED = {
    "GRPO without KL, wrecked at step 230": (grpo, {"wrecked_at": 230, "steps": 320, "beta": 0.0}),
    "PPO, wrecked at step 640": (ppo, {"wrecked_at": 640, "steps": 1008}),
}


def are_equal(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds, failures = parser.parse_args().seeds, 0
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_num_threads(1)
    print(
        "| Training | Seed | Unguarded | Guarded | Same weights | Incidents |\n" + "|---" * 6 + "|"
    )
    for name, (train, options) in (HEALTHY | WRECKED).items():
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                bare, bare_score = train(seed, None, **options)
                guarded, score = train(seed, Path(folder), **options)
                incidents = [(e["step"], e["kind"], e["action"]) for e in sw.read_incidents(folder)]
            is_same = are_equal(bare, guarded)
            is_caught = any(kind == "rollback" for _, kind, _ in incidents)
            failures += not (is_caught if name in WRECKED else is_same)
            cells = name, seed, f"{bare_score:.3g}", f"{score:.3g}", is_same, incidents or "none"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
