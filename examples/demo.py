"""Play MsPacman into a store, sampling as DQN would. Run it again, or kill it first, and it resumes."""

import time
from pathlib import Path

import ale_py
import click
import gymnasium as gym
from rich.console import Console
from rich.progress import track

import mmreplay


def make_env() -> gym.Env:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/MsPacman-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def play(buffer: mmreplay.ReplayBuffer, steps: int) -> None:
    env = make_env()
    obs, _ = env.reset()
    for step in track(range(steps), "Playing MsPacman", console=Console(stderr=True)):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step % 4 == 0:
            buffer.sample(32)  # An agent would learn from this batch.
    buffer.commit()


def report(buffer: mmreplay.ReplayBuffer) -> None:
    step = buffer.get(buffer.ids[-1])
    raw = len(buffer) * sum(value.nbytes for value in step.values())
    disk = sum(file.stat().st_size for file in buffer.path.rglob("*") if file.is_file())
    print(f"Stored:   {len(buffer):,} steps in {len(buffer.episodes()):,} episodes")
    print(f"On disk:  {disk / 1e6:,.1f} MB, against {raw / 1e6:,.0f} MB as plain arrays ({raw / disk:,.0f}× smaller)")
    start, batches = time.perf_counter(), 2000
    for _ in range(batches):
        buffer.sample(32)
    seconds = time.perf_counter() - start
    print(f"Sampling: {32 * batches / seconds:,.0f} steps a second ({1e6 * seconds / batches:,.0f} µs a batch of 32)")


@click.command(help=__doc__)
@click.option("--path", type=Path, default="runs/demo", show_default=True)
@click.option("--steps", type=click.IntRange(1), default=40_000, show_default=True, help="Steps to play in this run.")
def main(path: Path, steps: int) -> None:
    try:
        with mmreplay.ReplayBuffer(path, capacity=1_000_000, frame_stack=4, commit_interval=5) as buffer:
            print(f"Resuming {path} at step {buffer.ids.stop:,}" if len(buffer) else f"Starting {path}", flush=True)
            play(buffer, steps)
            report(buffer)
    except mmreplay.MMReplayError as error:
        raise click.ClickException(str(error)) from error
    print(f"Look inside: mmreplay inspect {path}")


if __name__ == "__main__":
    main()
