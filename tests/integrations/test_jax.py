"""JAX runs in a process of its own, because its threads do not survive the forks of other tests."""

import subprocess
import sys

PROGRAM = """
import sys
import jax, jax.numpy as jnp, numpy as np, pytest
import mmreplay, mmreplay.integrations.jax

stores = [mmreplay.ReplayBuffer(f"{sys.argv[1]}/{name}", 100, alpha=1.0) for name in "ab"]
for store in stores:
    obs = {"z": jnp.arange(20.0, dtype=jnp.bfloat16), "a": np.zeros((20, 2))}
    store.extend(obs, reward=jnp.ones(20), terminated=np.arange(20) % 7 == 6, extras={"task": list("ab" * 10)})
buffer, traces = stores[0], []

@jax.jit
def total(batch):
    traces.append(batch)
    return (batch.weights * batch.discounts * batch.obs["z"]).sum(), batch

for _ in range(3):
    batch = buffer.sample(8, gamma=0.5)
    value, back = total(batch)
    assert value == (batch.discounts * batch.ids).sum()
total(buffer.get(range(8), gamma=0.5))
assert len(traces) == 1 and type(back) is mmreplay.Batch and list(back) == ["obs", "reward", "terminated"]
assert back.obs["z"].dtype == jnp.bfloat16 and list(back.obs) == ["z", "a"]

windows = buffer.sample_sequences(4, 5)
assert jax.vmap(lambda window: window.valid.sum())(windows).tolist() == windows.valid.sum(1).tolist()
assert "reward: 20" in repr(jax.tree.map(np.size, windows))

buffer.update_priorities(back.ids, jnp.full(8, 2.5, jnp.bfloat16))
assert set(buffer.priorities(batch.ids)) == {2.5}

both = mmreplay.mix(stores, shares=[0, 1])
cut = total(both.sample(8, gamma=0.5))[1].ids
for call in (lambda: both.update_priorities(cut, 9.0), lambda: both.update(cut, {"reward": np.ones(8)})):
    with pytest.raises(mmreplay.ArgumentError, match="JAX cuts"):
        call()
assert all(store.priorities(store.ids).max() < 9 for store in stores)
"""


def test_batches_pass_through_jax(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], check=True)
