"""A Stable-Baselines3 job that is preempted by SIGTERM and requeued, as on SLURM. It loses no step.

sbatch --requeue --wrap "srun python examples/preempted.py runs/preempted"

The handler only sets a flag, so that the checkpoint falls between two steps. If SIGKILL comes first, the job goes back
to its last regular checkpoint, with the model and the buffer matched.
"""

import argparse
import shutil
import signal
import sys
from pathlib import Path

import gymnasium as gym
from stable_baselines3 import DQN

from mmreplay.integrations.sb3 import ReplayBuffer

SLICE = 100  # steps between looks at the flag


def save(model, run):
    """A checkpoint counts once its folder has its final name."""
    partial, folder = run / "partial", run / f"checkpoint-{model.num_timesteps:012}"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    model.save(partial / "model")
    model.save_replay_buffer(partial / "buffer")
    partial.rename(folder)
    for older in sorted(run.glob("checkpoint-*"))[:-1]:
        shutil.rmtree(older)


def train(run, steps, checkpoint_every):
    signals = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    if checkpoints := sorted(run.glob("checkpoint-*")):
        model = DQN.load(checkpoints[-1] / "model", gym.make("CartPole-v1"))
        model.load_replay_buffer(checkpoints[-1] / "buffer")
    else:
        buffer = {"path": run / "replay", "snapshots": True}
        exploring = {"exploration_initial_eps": 0.1, "exploration_final_eps": 0.1}
        model = DQN(
            "MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=buffer, **exploring
        )
        save(model, run)
    print(f"starting at step {model.num_timesteps}, with {model.replay_buffer.size()} stored", flush=True)

    while model.num_timesteps < steps:
        model.learn(SLICE, reset_num_timesteps=False)
        if (stopping := bool(signals)) or model.num_timesteps % checkpoint_every == 0 or model.num_timesteps >= steps:
            save(model, run)
        if stopping:
            print(f"preempted at step {model.num_timesteps}")
            sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder for the store and the checkpoints")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--checkpoint-every", type=int, default=10_000)
    train(**vars(parser.parse_args()))
