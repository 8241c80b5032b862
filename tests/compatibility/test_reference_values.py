"""Models saved by unmask 0.6.0 give the denoiser outputs, scores and training losses that 0.6.0 computed.

`reference_models.tar.xz` holds, for each case of `reference_values.json`:

    models/CASE/                    a format 6 model directory with a checkpoint, as 0.6.0 wrote it
    denoiser_outputs.safetensors    the output of `compute_denoiser_output`, under the key CASE
    data/TASK.jsonl                 synthetic training data

Every value was recorded by running the functions of this module on 0.6.0, in float32, on one thread of an x86-64 CPU.
The networks have a hidden size of 16 and no dropout, and the "pretrained" models began with random weights. Each run
was stopped by SIGINT after 57 of 80 steps. Where a case has to cover every stage, the weights of a finished run were
copied into a new run of 6 steps per stage, which was stopped in its first stage.

Do not record the values again from later code: a mismatch means that a user's model or resumed run changes.
The training losses also depend on the batch order and on the order in which an objective draws its noise.
`compute_denoiser_output` is the only function that uses internals; update it when they move.
"""

import copy
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import unmask
from unmask.training.report import Observer

FIXTURE_DIRECTORY = Path(__file__).parent
CASES = json.loads((FIXTURE_DIRECTORY / "reference_values.json").read_text("utf-8"))
SCORED_CASE_NAMES = [name for name, case in CASES.items() if case["score"]]
UNSCORED_CASE_NAMES = [name for name, case in CASES.items() if not case["score"]]

SCORED_ROW_COUNT = 4
TIMESTEP = 0.4
# Other instruction sets and thread counts changed outputs by up to 2e-6, scores by 1e-7 and losses by 7e-6.
OUTPUT_TOLERANCE = 1e-4
SCORE_TOLERANCE = 1e-5
LOSS_TOLERANCE = 1e-4

pytestmark = pytest.mark.usefixtures("fp32")


@torch.no_grad()
def compute_denoiser_output(model, family, input_ids, source_ids=None, vector_size=None):
    """Run the denoiser once at `TIMESTEP`, on one sequence.

    Args:
        model: A loaded `unmask.Model`.
        family: "tokens", "gaussian", "encoder_states" or "sentence_latent".
        input_ids: Token ids, including the start and end tokens.
        source_ids: Token ids of the source or label, without start and end tokens; None for an unconditional model.
        vector_size: Size of each noisy vector, for "gaussian" and "encoder_states".

    Returns:
        Float [position_count, output_size]: logits, or the estimate of the clean vectors for "gaussian" and
        "encoder_states". "tokens" and "gaussian" omit the positions of the start and end tokens.
    """
    from unmask.data.canvas import canvas_of, flat_positions, source_canvas
    from unmask.diffusion.estimating import Estimator
    from unmask.networks.memory import Memory
    from unmask.networks.sentences import with_doubt

    components = model.parts
    denoiser = components.denoiser
    special_ids = components.tokenizer.specials
    batch = canvas_of([input_ids], [[0] + [1] * (len(input_ids) - 2) + [0]], special_ids.pad)
    timesteps = torch.tensor([TIMESTEP])
    condition = None if source_ids is None else denoiser.read(source_canvas([source_ids], special_ids))

    if family == "tokens":
        return denoiser.head(denoiser(batch.tokens, batch.present, flat_positions(batch.free), timesteps, condition))
    if family == "sentence_latent":
        from unmask.objectives.next_token import NextToken

        latent_mean, _ = denoiser.posterior(batch)
        condition = Memory(batch.present[:, :0], states=with_doubt(latent_mean, torch.zeros(1, 1)))
        objective = NextToken(components.decoder, special_ids.mask, special_ids.end, None)
        return components.decoder.head(objective.predictions(batch, condition)[0])
    noise_level = components.process.level(timesteps, len(input_ids))
    if family == "encoder_states":
        noisy_vectors = build_noisy_vectors(len(input_ids), vector_size)
        return denoiser.predict(noisy_vectors, noise_level.at(batch.present).signal, batch.present, None, condition)
    noisy_vectors = build_noisy_vectors(len(input_ids) - 2, vector_size)
    noise_level = noise_level.at(batch.free)
    estimator = Estimator(denoiser, components.process, batch, components.process.space.table())
    return estimator.clean(estimator.hidden(noisy_vectors, noise_level, None, condition), noisy_vectors, noise_level)


def build_noisy_vectors(position_count, vector_size):
    """Return Float [position_count, vector_size] in [-1, 1], independent of any random number generator."""
    indices = torch.arange(position_count * vector_size, dtype=torch.float64)
    return indices.square().sin().float().view(position_count, vector_size)


class InterruptingObserver(Observer):
    """Raise SIGINT after `step_count` optimizer steps, so that the run validates and saves a checkpoint."""

    def __init__(self, step_count):
        self.remaining_step_count = step_count

    def stepped(self, state):
        self.remaining_step_count -= 1
        if self.remaining_step_count == 0:
            signal.raise_signal(signal.SIGINT)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def compute_score(model, rows):
    score = model.score(rows[:SCORED_ROW_COUNT], seed=0)
    return {name: getattr(score, name) for name in ("nats_per_token", "bits_per_byte", "stderr", "tokens", "bound")}


def resume_training(model_directory, rows, step_count):
    """Resume for `step_count` steps, or to the end if it is None, and return the new rows of metrics.jsonl."""
    metrics_path = model_directory / "metrics.jsonl"
    previous_row_count = len(read_json_lines(metrics_path))
    if step_count is None:
        unmask.train(rows, model_directory, resume=True, device="cpu")
    else:
        with pytest.raises(KeyboardInterrupt):
            unmask.train(rows, model_directory, resume=True, device="cpu", observer=InterruptingObserver(step_count))
    field_names = ("stage", "step", "tokens", "train", "held_out", "unigram")
    new_rows = read_json_lines(metrics_path)[previous_row_count:]
    return [{name: row[name] for name in field_names if name in row} for row in new_rows]


@pytest.fixture
def model(archive_directory, case_name):
    return unmask.load(archive_directory / "models" / case_name, "cpu")


@pytest.fixture
def rows(archive_directory, case_name):
    return read_json_lines(archive_directory / "data" / f"{CASES[case_name]['task']}.jsonl")


def test_cases_cover_every_released_recipe():
    public_api = json.loads((FIXTURE_DIRECTORY / "public_api.json").read_text("utf-8"))
    assert {case["recipe"] for case in CASES.values()} == set(public_api["recipes"])


@pytest.mark.parametrize("case_name", CASES)
def test_denoiser_output_matches_reference(archive_directory, case_name, model):
    expected = load_file(archive_directory / "denoiser_outputs.safetensors")[case_name]
    actual = compute_denoiser_output(model, **CASES[case_name]["denoiser_input"])
    torch.testing.assert_close(actual, expected, rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.parametrize("case_name", SCORED_CASE_NAMES)
def test_score_matches_reference(case_name, model, rows):
    assert compute_score(model, rows) == pytest.approx(CASES[case_name]["score"], rel=SCORE_TOLERANCE)


@pytest.mark.parametrize("case_name", UNSCORED_CASE_NAMES)
def test_score_rejects_model_without_likelihood(model, rows):
    with pytest.raises(unmask.UnmaskError, match="likelihood"):
        compute_score(model, rows)


@pytest.mark.parametrize("case_name", CASES)
def test_resumed_training_matches_reference_losses(archive_directory, case_name, rows, tmp_path):
    case = CASES[case_name]
    model_directory = shutil.copytree(archive_directory / "models" / case_name, tmp_path / "model")
    actual = resume_training(model_directory, rows, case["resumed_step_count"])
    expected = copy.deepcopy(case["metrics"])
    for row in expected:
        for name in row.keys() & {"train", "held_out", "unigram"}:
            row[name] = pytest.approx(row[name], rel=LOSS_TOLERANCE)
    assert actual == expected
