"""A fused model against its stock twin."""

import copy
import inspect
import pickle
from collections import Counter

import pytest
import torch
import transformers

import cupy_losses as cl
from tests import language_reference as language
from tests.backends import HAS_GPU, uses_inductor
from tests.reference import assert_close, assert_same_bits

from .tiny import (
    CAUSAL_MODELS,
    CLASSES,
    assert_same_step,
    batch_of,
    loss_and_gradients,
    tiny,
    tiny_and_stock,
)


def twins(device="cpu", kind="llama", **changes):
    """The fused one, and the stock one."""
    stock = tiny(kind, **changes).to(device)
    return cl.fuse_lm_head(copy.deepcopy(stock)), stock


def check_step(ours, stock, batch, call=None, tolerance=2e-5):
    assert (ours if call is None else call)(**batch).logits is None
    found = loss_and_gradients(ours, batch, call)
    assert_same_step(found, loss_and_gradients(stock, batch), tolerance)
    return found[1]


@pytest.mark.filterwarnings("ignore")
def test_every_causal_model_is_served_exactly_or_refused():
    outcomes = {}
    for kind in CAUSAL_MODELS:
        try:
            model, batch, expected = tiny_and_stock(kind)
        except Exception:
            outcomes[kind] = "not built"
            continue
        try:
            cl.fuse_lm_head(model)
        except TypeError as error:
            outcomes[kind] = "refused"
            assert f"cannot serve {type(model).__name__}: it" in str(error)  # noqa: PT017
            assert "forward" not in vars(model)
            continue
        try:
            assert_same_step(loss_and_gradients(model, batch), expected)
            assert model(**batch).logits is None
            outcomes[kind] = "served"
        except Exception as error:
            outcomes[kind] = repr(error)
    counts = Counter(outcomes.values())
    print(transformers.__version__, counts, [k for k, v in outcomes.items() if v == "refused"])
    assert not {k: v for k, v in outcomes.items() if v not in ("not built", "refused", "served")}
    assert counts["served"] > 0.8 * len(outcomes)


@pytest.mark.skipif(HAS_GPU, reason="runs on the CPU, and needs the network")
@pytest.mark.usefixtures("optimised")
def test_pretrained_distilgpt2():
    stock = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer(
        "The quick brown fox jumps over the lazy dog.", return_tensors="pt"
    ).input_ids
    ours = cl.fuse_lm_head(copy.deepcopy(stock))
    check_step(ours, stock, {"input_ids": tokens, "labels": tokens}, tolerance=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {}),  # a soft cap
        ("cohere", {}),  # a scale
        ("phi", {}),  # a bias
        ("mixtral", {"router_aux_loss_coef": 0.5}),
    ],
)
@pytest.mark.parametrize("more", ["nothing", "num_items_in_batch", "shift_labels"])
def test_what_a_model_does_around_its_head(torch_backend, kind, changes, more):
    batch = batch_of(device=torch_backend.device)
    given = {"num_items_in_batch": torch.tensor(50), "shift_labels": batch["labels"].flip(0)}
    batch |= {name: value for name, value in given.items() if name == more}
    check_step(*twins(torch_backend.device, kind, **changes), batch)


def test_a_sequence_to_sequence_model(torch_backend):
    config = transformers.T5Config(vocab_size=CLASSES, d_model=16, d_ff=16, num_layers=1)
    config.decoder_start_token_id = 0
    stock = transformers.T5ForConditionalGeneration(config).to(torch_backend.device)
    check_step(cl.fuse_lm_head(copy.deepcopy(stock)), stock, batch_of(device=torch_backend.device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(torch_backend, dtype):
    models, batch = twins(torch_backend.device), batch_of(device=torch_backend.device)
    with torch.autocast(torch_backend.device, dtype):
        check_step(*models, batch, tolerance=torch.finfo(dtype).eps)


def test_options(torch_backend):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0, "temperature": 0.7}
    options |= {"weight": torch.rand(CLASSES), "chunk_rows": 5}
    (ours, stock), batch = twins(torch_backend.device), batch_of(device=torch_backend.device)
    hidden = stock.model(batch["input_ids"]).last_hidden_state[:, :-1]
    arrays = (each.cpu() for each in (hidden, stock.lm_head.weight, batch["labels"][:, 1:]))
    expected = language.linear_cross_entropy(*arrays, **options)
    assert_close(cl.fuse_lm_head(ours, **options)(**batch).loss, expected.detach(), 1e-5)
    ours.forward = torch.autocast("cpu", enabled=False)(ours.forward)  # as accelerate wraps it
    check_step(cl.fuse_lm_head(ours), stock, batch)


def test_another_ignore_index_counts_beside_the_models():
    (ours, stock), batch = twins(), batch_of()
    marked = batch | {"labels": batch["labels"].clamp_min(0)}
    assert_close(cl.fuse_lm_head(ours, ignore_index=0)(**marked).loss, stock(**batch).loss.detach())


def test_all_other_calls_are_as_before():
    (ours, stock), batch = twins(), batch_of()
    tokens = batch["input_ids"]
    assert_same_bits(ours(tokens).logits, stock(tokens).logits)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    ours.eval(), stock.eval()
    for name in ("loss", "logits"):
        assert_same_bits(ours(**batch)[name], stock(**batch)[name])
    assert_same_bits(
        *(m.generate(tokens, max_new_tokens=3, do_sample=False) for m in (ours, stock))
    )


def test_labels_by_position_and_a_tuple_for_a_result():
    (ours, stock), batch = twins(), batch_of()
    gap = [None] * (list(inspect.signature(stock.forward).parameters).index("labels") - 1)
    loss, logits = ours(batch["input_ids"], *gap, batch["labels"], return_dict=False)
    assert logits is None
    assert_close(loss, stock(**batch).loss.detach())


def test_it_copies_pickles_and_saves(tmp_path):
    (ours, stock), batch = twins(), batch_of()
    ours(**batch)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    stored = pickle.dumps(ours)
    assert b"fused_forward" not in stored
    copies = copy.deepcopy(ours), pickle.loads(stored)
    ours.save_pretrained(tmp_path)
    ours.lm_head.weight.data.zero_()
    for each in copies:
        check_step(each, stock, batch)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert_same_bits(loaded(**batch).logits, stock(**batch).logits)


def test_a_replica_of_data_parallel_runs_its_own_layers():
    (ours, _), other, batch = twins(), tiny(), batch_of()
    replica = copy.deepcopy(ours)._replicate_for_data_parallel()
    replica.model, replica.lm_head = other.model, other.lm_head
    output = replica(**batch)
    assert output.logits is None
    assert_close(output.loss, other(**batch).loss.detach())


def test_fusing_leaves_no_trace():
    """On a short input BigBird changes its attention for good."""
    model = tiny("big_bird")
    random = torch.get_rng_state()
    cl.fuse_lm_head(model)
    assert model.bert.attention_type == "block_sparse"
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random)


def test_a_new_head_is_followed():
    models = twins()
    for each in models:
        torch.manual_seed(0)
        each.resize_token_embeddings(CLASSES + 7)
    check_step(*models, batch_of())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(torch_backend, reentrant):
    ours, stock = twins(torch_backend.device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_step(ours, stock, batch_of(device=torch_backend.device))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("fuses_first", [False, True])
@uses_inductor
def test_compiled_whole(torch_backend, kind, fuses_first):
    torch.compiler.reset()
    stock = tiny(kind, num_hidden_layers=2).to(torch_backend.device)
    ours = cl.fuse_lm_head(copy.deepcopy(stock)) if fuses_first else copy.deepcopy(stock)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    compiled = compiled if fuses_first else cl.fuse_lm_head(compiled)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            check_step(ours, stock, batch_of(device=torch_backend.device), compiled)


@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2},
        {"target_modules": ["lm_head"], "lora_bias": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_peft(torch_backend, fuses_first, adapter):
    import peft

    def wrapped(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, init_lora_weights=False, **adapter)
        return peft.get_peft_model(model, config)

    ours, stock = twins(torch_backend.device)
    ours = wrapped(ours) if fuses_first else cl.fuse_lm_head(wrapped(copy.deepcopy(stock)))
    gradients = check_step(ours, wrapped(stock), batch_of(device=torch_backend.device))
    on_the_head = [each for name, each in gradients.items() if "lm_head" in name]
    assert bool(on_the_head) == ("lm_head" in str(adapter))
    assert all(each.any() for each in on_the_head)


@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_with_an_adapter_and_checkpoints(torch_backend, breaks):
    import peft

    torch.compiler.reset()
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    stock = peft.get_peft_model(tiny(intermediate_size=CLASSES), config).to(torch_backend.device)
    ours = cl.fuse_lm_head(copy.deepcopy(stock))
    if breaks:  # as checkpoints do in a stock model too
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (ours.get_decoder().norm, ours.get_output_embeddings()) if breaks else ():
        module.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(ours, fullgraph=not breaks, backend="aot_eager")
    check_step(ours, stock, batch_of(device=torch_backend.device), compiled)


def test_trainer_with_accumulation_and_metrics(torch_backend, tmp_path):
    batch = batch_of(rows=16)
    rows = [{name: values[i] for name, values in batch.items()} | {"unused": 1} for i in range(16)]

    def accuracy(prediction):
        return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            max_steps=4,
            optim="sgd",
            learning_rate=0.1,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=2,
            use_cpu=torch_backend.device == "cpu",
            disable_tqdm=True,
        )
        data = {"train_dataset": rows, "eval_dataset": rows}
        trainer = transformers.Trainer(model, arguments, compute_metrics=accuracy, **data)
        trainer.train()
        names = "loss", "grad_norm", "eval_loss", "eval_accuracy"
        return [log[name] for log in trainer.state.log_history for name in names if name in log]

    ours, stock = twins()
    seen = []
    ours.register_forward_hook(lambda m, _, output: seen.append((m.training, "logits" in output)))
    found = train(ours)
    assert len(found) == 12
    assert found == pytest.approx(train(stock), rel=1e-4)
    assert set(seen) == {(True, False), (False, True)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda logits: logits.clamp(-1, 1), "`clamp`"),
        (lambda logits: torch.relu(logits), "`relu`"),
        (lambda logits: logits - 1, "`sub`"),
        (lambda logits: -logits, "`neg`"),
        (lambda logits: logits * -2, "a factor"),
        (lambda logits: logits + torch.rand(4, CLASSES), "a sum with"),
        (lambda logits: logits.tanh().tanh(), "a second soft cap"),
        (lambda logits: logits.__setitem__(0, 0), "`setitem`"),
    ],
)
def test_a_step_that_cannot_be_fused_is_refused_now_or_when_it_appears(change, cause):
    message, (ours, stock) = f"cannot serve LlamaForCausalLM: it applies {cause}", twins()
    for model in (ours, stock):
        model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
    with pytest.raises(TypeError, match=message):
        cl.fuse_lm_head(stock)
    with pytest.raises(TypeError, match=message):
        ours(**batch_of(rows=1, steps=4))
    assert "forward" not in vars(stock) | vars(ours.lm_head)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: 2 * (0.5 * (logits + torch.arange(CLASSES) / 9)).tanh(),
        lambda logits: torch.linspace(1, 2, CLASSES) * (torch.ones(1, 1, CLASSES) + logits / 3),
        lambda logits: logits[:, :, :][None][0].to(torch.float32),
    ],
)
def test_steps_that_can_be_fused(change):
    models = twins()
    for model in models:
        model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
    check_step(*models, batch_of())


def test_bad_arguments():
    hooked, by_hand = tiny(), tiny()
    by_hand.lm_head.forward = lambda hidden: hidden @ by_hand.lm_head.weight.T
    hooked.loss_function = cl.causal_lm_loss
    for model, options, error, message in [
        (torch.nn.Linear(2, 2), {}, TypeError, "cannot serve Linear: it holds no transformers"),
        (tiny().model, {}, TypeError, "cannot serve LlamaModel: get_output_embeddings"),
        (by_hand, {}, TypeError, "its logits do not come from a plain linear layer"),
        (hooked, {}, TypeError, "its loss_function is causal_lm_loss"),
        (tiny("gemma2"), {"softcap": 3.0}, TypeError, "a second soft cap"),
        (tiny(), {"smoothing": 0.1}, TypeError, "has no option smoothing"),
        (tiny(), {"label_smoothing": 2}, ValueError, "label_smoothing must be between"),
    ]:
        with pytest.raises(error, match=message):
            cl.fuse_lm_head(model, **options)
    with pytest.raises(IndexError, match=f"is {CLASSES}, out of range"):
        twins()[0](torch.ones(1, 3).long(), labels=torch.full((1, 3), CLASSES))
