"""The recipes in docs/language.md, against the losses of TRL's own trainers."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers

from .tiny import CLASSES, assert_same_step, batch_of, loss_and_gradients, tiny

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")
PROMPT = 5


@pytest.fixture(scope="module")
def recipes():
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
    code = re.search(r"## Recipes.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code.replace('"cuda"', '"cpu"'), names := {})
    return names


def trainer_of(kind, config, model, folder, row, **arguments):
    import tokenizers

    words = tokenizers.models.WordLevel({str(i): i for i in range(CLASSES)}, "2")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    config = config(str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False)
    data = datasets.Dataset.from_list([row] * 8)
    return kind(model, args=config, train_dataset=data, processing_class=tokenizer, **arguments)


def completions():
    """Of several lengths, after a prompt."""
    tokens = batch_of(rows=4)["input_ids"]
    is_kept = torch.arange(12) < torch.tensor([12, 9, 7, 11])[:, None]
    is_completion = is_kept & (torch.arange(12) >= PROMPT)
    return tokens, is_kept.long(), is_completion.long(), tokens.masked_fill(~is_completion, -100)


def assert_same_loss(models, tokens, recipe, theirs):
    def ours():
        return recipe(models[0].model(tokens).last_hidden_state, models[0].lm_head.weight)

    steps = [
        loss_and_gradients(model, {}, lambda loss=loss: {"loss": loss()})
        for model, loss in zip(models, (ours, theirs), strict=True)
    ]
    assert_same_step(*steps)


def test_dpo(recipes, tmp_path):
    models = (model := tiny()), copy.deepcopy(model)
    row = {"prompt": "3", "chosen": "4", "rejected": "5"}
    trainer = trainer_of(trl.DPOTrainer, trl.DPOConfig, models[1], tmp_path, row, ref_model=tiny())
    trainer.precompute_ref_logps = True
    (tokens, attended, mask, labels), reference = completions(), -25 * torch.rand(4)
    inputs = {"input_ids": tokens, "attention_mask": attended, "completion_mask": mask}
    inputs |= {"ref_chosen_logps": reference[:2], "ref_rejected_logps": reference[2:]}
    assert_same_loss(
        models,
        tokens,
        lambda *layer: recipes["dpo"](*layer, labels, reference),
        lambda: trainer.compute_loss(trainer.model, inputs),
    )


def test_grpo(recipes, tmp_path):
    def config(*args, **keywords):
        chosen = {"loss_type": "bnpo", "temperature": 0.7, "use_bias_correction_kl": False}
        return trl.GRPOConfig(*args, **chosen, **keywords)

    models, reward = ((model := tiny()), copy.deepcopy(model)), lambda **_: [0]
    row = {"prompt": "3"}
    trainer = trainer_of(trl.GRPOTrainer, config, models[1], tmp_path, row, reward_funcs=reward)
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.04, 1
    tokens, attended, mask, labels = completions()
    logs = (model(tokens).logits[:, :-1] / 0.7).log_softmax(-1).detach()
    old, reference = logs.gather(-1, tokens[:, 1:, None])[..., 0] + torch.randn(2, 4, 11) / 3
    inputs = {
        "prompt_ids": tokens[:, :PROMPT],
        "prompt_mask": attended[:, :PROMPT],
        "completion_ids": tokens[:, PROMPT:],
        "completion_mask": mask[:, PROMPT:],
        "advantages": (advantages := torch.randn(4)),
        "old_per_token_logps": old[:, PROMPT - 1 :],
        "ref_per_token_logps": reference[:, PROMPT - 1 :],
    }
    assert_same_loss(
        models,
        tokens,
        lambda *layer: recipes["grpo"](*layer, labels, old, reference, advantages, 0.7),
        lambda: trainer.compute_loss(trainer.model, inputs),
    )


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_distillation(recipes, beta):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    models, (tokens, _, mask, labels) = ((model := tiny()), copy.deepcopy(model)), completions()
    hidden, head = torch.randn(4, 12, 24), torch.randn(CLASSES, 24) / 3

    def theirs():
        states = models[1].model(tokens).last_hidden_state[:, :-1], hidden[:, :-1]
        return _chunked_divergence_loss(*states, models[1].lm_head.weight, head, mask[:, 1:], beta)[
            0
        ]

    assert_same_loss(
        models,
        tokens,
        lambda *layer: recipes["distillation"](*layer, hidden, head, labels, beta),
        theirs,
    )
