"""Trains the sampler on meta-data, the pruner on curves, and the portfolio on recordings."""

import functools
import logging
import zlib
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from jaxhpo import agent
from jaxhpo.policies.pretrained.candidates import N_CANDIDATES, N_FEATURES
from jaxhpo.policies.pretrained.conditioning import create_family_prior
from jaxhpo.policies.pretrained.gaussian_process import GaussianProcess
from jaxhpo.policies.pretrained.geometry import Geometry
from jaxhpo.policies.pretrained.prior import MetaFeatures
from jaxhpo.policies.pretrained.sampler import CandidateScorer
from jaxhpo.policies.pretrained.weights import SHIPPED_WEIGHTS_PATH, Weights, load_weights
from jaxhpo.pretraining.functions import MAX_DIMS
from jaxhpo.pretraining.meta_data import read_meta_data
from jaxhpo.pretraining.portfolio import learn_portfolio
from jaxhpo.pretraining.priors import fit_priors
from jaxhpo.pretraining.pruner import train_pruner
from jaxhpo.pretraining.rounds import run_rounds
from jaxhpo.pretraining.surrogate import SurrogateEnv
from jaxhpo_envs.curves.files import load_curves
from jaxhpo_envs.families import get_family
from jaxhpo_envs.replay.recordings import load_recordings
from jaxhpo_envs.spaces import load_space

logger = logging.getLogger(__name__)

_A2C_CONFIG = agent.A2CConfig(learning_rate=2e-3, gamma=0.9, gae_lambda=0.4, entropy_coef=0.0)
_STEPS_PER_UPDATE = 12
# Many pending trials need longer episodes, so only one round in `_LARGE_BATCH_PERIOD` has them.
_SMALL_BATCH_ENV, _LARGE_BATCH_ENV = SurrogateEnv(), SurrogateEnv(max_pending=63, n_steps=96)
_LARGE_BATCH_PERIOD = 12


def train(
    input_path: Path,
    output_path: Path,
    n_rounds: int,
    n_envs: int,
    seed: int,
    base_path: Path = SHIPPED_WEIGHTS_PATH,
) -> None:
    """Write the weights in `base_path` to `output_path`, with the learned fields replaced.

    Args:
        input_path: A meta-data file, which replaces `priors` and `network`; a .npz file of curves,
            which trains `pruner` further; or a directory of recordings, which replaces `portfolio`.
        n_rounds, n_envs: A network trains for `n_rounds` on `n_envs` simulated searches at once,
            and resumes from the `.checkpoint` file beside `output_path` if that exists.
    """
    weights, checkpoint_path = load_weights(base_path), output_path.with_suffix(".checkpoint")
    if input_path.is_dir():
        recordings = load_recordings(input_path)
        weights = replace(weights, portfolio=learn_portfolio(recordings))
        logger.info("Ordered %d choices on %d tables.", len(weights.portfolio), len(recordings))
    elif input_path.suffix == ".npz":
        tasks = list(load_curves(input_path).values())
        checksums = (zlib.crc32(path.read_bytes()) for path in (input_path, base_path))
        fingerprint = f"{[*checksums]} {seed} {n_envs} {n_rounds}"
        settings = n_rounds, n_envs, seed, checkpoint_path, fingerprint
        weights = replace(weights, pruner=train_pruner(tasks, weights.pruner, *settings))
    else:
        meta_data = read_meta_data(input_path)
        prior_key, *keys = jax.random.split(jax.random.key(seed), 3)
        weights = replace(weights, priors=fit_priors(prior_key, meta_data))
        fingerprint = f"{zlib.crc32(input_path.read_bytes())} {seed} {n_envs}"
        processes = stack_processes(meta_data, weights)
        network = _train_network(keys, processes, n_rounds, n_envs, checkpoint_path, fingerprint)
        weights = replace(weights, network=network)
    weights.save(output_path)
    checkpoint_path.unlink(missing_ok=True)


def _train_network(
    keys: list[jax.Array],
    processes: GaussianProcess,
    n_rounds: int,
    n_envs: int,
    checkpoint_path: Path,
    fingerprint: str,
) -> np.ndarray:
    """Return the weights of the sampler's actor-critic."""
    init_key, train_key = keys

    def run_round(number: int, state: agent.A2CState) -> tuple[agent.A2CState, jax.Array]:
        env = _SMALL_BATCH_ENV if number % _LARGE_BATCH_PERIOD else _LARGE_BATCH_ENV
        return train_round(jax.random.fold_in(train_key, number), state, env, processes, n_envs)

    state = init_learner_state(init_key)
    return np.asarray(run_rounds(run_round, state, n_rounds, checkpoint_path, fingerprint).weights)


def init_learner_state(key: jax.Array) -> agent.A2CState:
    """Return the actor-critic's initial state."""
    obs = np.zeros((1, N_CANDIDATES, N_FEATURES), np.float32)
    return agent.init(key, CandidateScorer(), obs, _A2C_CONFIG)


def stack_processes(meta_data: pd.DataFrame, weights: Weights) -> GaussianProcess:
    """Stack a process for each family, table and metric in `meta_data`, padded to `MAX_DIMS`."""
    processes = []
    for row in meta_data.drop_duplicates(["family", "table", "metric"]).itertuples():
        family = get_family(row.family)
        space = load_space(
            family.get_space_file(), "classification" if row.n_classes else "regression"
        )
        meta_features = MetaFeatures(row.n_rows, row.n_features, row.n_classes, row.metric)
        prior = create_family_prior(weights, family, "", space, meta_features)
        assert prior is not None
        padding = (0, MAX_DIMS - space.n_dims)
        fields = zip(Geometry.from_space(space), (1, False, 0, -1), strict=True)
        geometry = Geometry(
            *(np.pad(array, padding, constant_values=fill_value) for array, fill_value in fields)
        )
        prior = prior._replace(first=np.pad(prior.first, (padding, (0, 0))))
        processes.append(GaussianProcess.from_space(space, prior)._replace(geometry=geometry))
    return jax.tree.map(lambda *leaves: jax.numpy.asarray(np.stack(leaves)), *processes)


@functools.partial(jax.jit, static_argnames=("env", "n_envs"))
def train_round(
    key: jax.Array,
    state: agent.A2CState,
    env: SurrogateEnv,
    processes: GaussianProcess,
    n_envs: int,
) -> tuple[agent.A2CState, jax.Array]:
    """Train on one episode in each of `n_envs`; return the new state and the mean final score."""
    reset_key, train_key = jax.random.split(key)
    n_updates = env.n_steps // _STEPS_PER_UPDATE
    with jax.default_matmul_precision("highest"):
        envs = agent.reset_envs(reset_key, env, processes, n_envs)
        state, envs, _ = agent.train(
            train_key, state, env, processes, envs, n_updates, _STEPS_PER_UPDATE
        )
    return state, envs.state.incumbent_score.mean()
