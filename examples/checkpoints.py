"""Checkpoints that pair an agent with a snapshot of its replay buffer, so that a killed run resumes exactly.

They are taken between episodes, and each episode seeds its own reset, so no environment state has to be saved.
"""

import argparse
import os
import shutil
from pathlib import Path

import torch

import mmreplay


class Checkpoints:
    """Keeps the newest checkpoint in ``run/checkpoints``. ``parts`` are the modules and optimizers to save."""

    def __init__(self, run, every, **parts):
        self.replay, self.folder = Path(run, "replay"), Path(run, "checkpoints")
        self.every, self.parts, self.saved_at = every, parts, None

    def resume(self):
        """Put the agent and the store back to the newest checkpoint. Call it before opening the buffer.

        Returns the episodes finished so far, as (step, return).
        """
        complete = sorted(self.folder.glob("*/agent.pt"))
        if not complete:
            return []
        state = torch.load(complete[-1])
        mmreplay.restore(complete[-1].parent / "replay", self.replay)  # Timed commits will have moved past it.
        for name, part in self.parts.items():
            part.load_state_dict(state["parts"][name])
        torch.set_rng_state(state["generator"])
        self.saved_at = state["step"]
        print(f"resumed at step {self.saved_at:,}", flush=True)
        return state["episodes"]

    def save(self, buffer, step, episodes, *, force=False):
        """Take a checkpoint if one is due. The first call always does, so there is always one to go back to."""
        if self.saved_at is not None and step - self.saved_at < (1 if force else self.every):
            return
        folder = self.folder / f"{step:012}"
        if folder.exists():  # A kill left it unfinished.
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        buffer.snapshot(folder / "replay")
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        with open(folder / "agent.partial", "wb") as file:
            torch.save({"parts": parts, "generator": torch.get_rng_state(), "step": step, "episodes": episodes}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder / "agent.partial", folder / "agent.pt")  # This makes the checkpoint count.
        for other in set(self.folder.iterdir()) - {folder}:
            shutil.rmtree(other)
        self.saved_at = step
        recent = [total for _, total in episodes[-10:]]
        print(f"step {step:,}" + (f": mean return {sum(recent) / len(recent):.1f}" if recent else ""), flush=True)


def command_line(description):
    """The arguments that were given, for a ``train`` function that has defaults for the others."""
    parser = argparse.ArgumentParser(description=description, argument_default=argparse.SUPPRESS)
    parser.add_argument("run", help="the folder for the replay buffer and the checkpoints")
    for option in ("--steps", "--seed", "--checkpoint-every"):
        parser.add_argument(option, type=int)
    return vars(parser.parse_args())
