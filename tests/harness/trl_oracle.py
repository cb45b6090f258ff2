"""TRL's trainers and a plain AdamW loop: what the numbers of preference tuning and distillation should be.

The samples come from Primus's batches. The models, the reference and the losses are transformers' and TRL's.
"""

import copy
import dataclasses
import warnings
from collections import defaultdict

import torch
import transformers
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from harness.fp8 import with_fp8_linears
from harness.oracle import (
    Curve,
    cosine_rate,
    experiment_and_batches,
    first_model,
    open_model,
    with_initial_adapter,
)

_METRICS = {
    "chosen": "chosen_reward",
    "rejected": "rejected_reward",
    "margins": "margin",
    "accuracies": "accuracy",
}


def rows_of(batch):
    """For each row that is not empty, its samples: all their tokens, and which of them are trained."""
    for row, mask in enumerate(batch.loss_mask):
        real = (
            torch.ones(len(mask), dtype=torch.bool)
            if batch.padding is None
            else torch.tensor(~batch.padding[row])
        )
        segments = torch.zeros(len(mask)) if batch.segments is None else torch.tensor(batch.segments[row])
        tokens, targets, trained = (
            torch.tensor(each[row]) for each in (batch.tokens, batch.targets, batch.loss_mask)
        )
        owns = [real & (segments == segment) for segment in segments[real].unique()]
        if mask.any():
            yield [(torch.cat([tokens[own][:1], targets[own]]), pad(trained[own], (1, 0))) for own in owns]


def _padded(samples, prefix=""):
    tokens, trained = zip(*samples, strict=True)
    columns = {
        "input_ids": tokens,
        "attention_mask": list(map(torch.ones_like, tokens)),
        "completion_mask": trained,
    }
    return {prefix + name: pad_sequence(each, batch_first=True).long() for name, each in columns.items()}


def _trainer(kind, config, model, experiment, settings, **more):
    import datasets

    record = (
        {"completion": "b", "label": True}
        if experiment.train.task == "kto"
        else {"chosen": "b", "rejected": "c"}
    )
    plain = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
        "output_dir": "trl",
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        experiment.data.tokenizer, pad_token="<|endoftext|>"
    )
    data = datasets.Dataset.from_list([{"prompt": "a"} | record] * 2)
    return kind(
        model, args=config(**plain, **settings), train_dataset=data, processing_class=tokenizer, **more
    )


def _frozen(model):
    copied = copy.deepcopy(model)
    return copied.merge_and_unload() if hasattr(copied, "peft_config") else copied


def _logged(trainer):
    return {name: values[-1] for name, values in trainer._metrics["train"].items()}


def _pairs(batch):
    samples = [each for row in rows_of(batch) for each in row]
    return samples[0::2], samples[1::2]


def _dpo(model, experiment, options):
    import trl

    settings = {"loss_type": options["loss"], "beta": options["beta"], "router_aux_loss_coef": 0}
    trainer = _trainer(trl.DPOTrainer, trl.DPOConfig, model, experiment, settings, ref_model=_frozen(model))

    def loss(batch):
        chosen, rejected = _pairs(batch)
        value, logged = trainer.compute_loss(model, _padded(chosen + rejected)), _logged(trainer)
        # TRL logs IPO's rewards without the division by length that its loss has.
        names = _METRICS.items() if options["loss"] == "sigmoid" else ()
        return value, {ours: logged[f"rewards/{theirs}"] for theirs, ours in names}

    return loss


def _without_reference(model, experiment, options):
    from trl.experimental import cpo, orpo

    simpo = options["loss"] == "simpo"
    settings = {"beta": options["beta"], "remove_unused_columns": False}
    settings |= {"loss_type": "simpo", "simpo_gamma": options["gamma"], "cpo_alpha": 0} if simpo else {}
    kinds = (cpo.CPOTrainer, cpo.CPOConfig) if simpo else (orpo.ORPOTrainer, orpo.ORPOConfig)
    trainer = _trainer(*kinds, model, experiment, settings)

    def loss(batch):
        chosen, rejected = _pairs(batch)
        inputs = _padded(chosen, "chosen_") | _padded(rejected, "rejected_")
        for side in ("chosen_", "rejected_"):
            untrained = inputs.pop(f"{side}completion_mask") == 0
            inputs[f"{side}labels"] = inputs[f"{side}input_ids"].masked_fill(untrained, -100)
        value, logged = trainer.get_batch_loss_metrics(model, inputs)
        if not simpo:  # TRL's own likelihood term takes in the prompt, and the paper's does not
            scores = trainer.concatenated_forward(model, inputs)[:2]
            value = -(scores[0] + trainer.odds_ratio_loss(*scores)[0]).mean()
        return value, {ours: logged[f"rewards/{theirs}"] for theirs, ours in _METRICS.items()}

    return loss


def _kto(model, experiment, options):
    import trl

    settings = options | {"router_aux_loss_coef": 0}
    trainer = _trainer(trl.KTOTrainer, trl.KTOConfig, model, experiment, settings, ref_model=_frozen(model))

    def loss(batch):
        """A row is one of TRL's batches."""
        labels, total, kl = iter(batch.per_sample["label"][0::2] > 0), 0, 0
        for row in rows_of(batch):
            inputs, share = _padded(row[0::2]) | _padded(row[1::2], "KL_"), len(row) / 2 / batch.count
            inputs["label"] = torch.tensor([bool(next(labels)) for _ in row[0::2]])
            total += trainer.compute_loss(model, inputs) * share
            kl += _logged(trainer)["kl"] * share
        return total, {"kl": kl}

    return loss


def _distill(model, experiment, options):
    from trl.experimental.gkd import GKDTrainer

    teacher, vocab = open_model(experiment.distill.teacher), experiment.model.vocab_size
    teacher = with_fp8_linears(teacher) if experiment.distill.teacher_precision else teacher
    temperature, share = options["temperature"], options["label_weight"]

    def loss(batch):
        kl = labels = 0
        for tokens, trained in (each for row in rows_of(batch) for each in row):
            ours, theirs = (
                each(tokens[None, :-1], use_cache=False).logits[0, trained[1:], :vocab]
                for each in (model, teacher)
            )
            kl += GKDTrainer.generalized_jsd_loss(
                ours, theirs.detach(), beta=0, temperature=temperature, reduction="sum"
            )
            labels += cross_entropy(ours, tokens[trained], reduction="sum")
        metrics = {"kl": kl.item() / batch.count, "label_loss": labels.item() / batch.count}
        return ((1 - share) * temperature**2 * kl + share * labels) / batch.count, metrics

    return loss


def replay(result, **options):
    """The curve of what `result` trained, and each metric's values: those of the steps, then the held-out one."""
    experiment, batches = experiment_and_batches(result)
    settings, rows, steps = experiment.optimizer, experiment.train.global_batch_size, experiment.train.steps
    model = first_model(experiment, result.folder / "oracle")
    if experiment.lora and experiment.lora.from_:
        import peft

        model = peft.PeftModel.from_pretrained(model, experiment.lora.from_, is_trainable=True)
    elif experiment.lora:
        model = with_initial_adapter(model, experiment, result.folder / "adapter")
    model.get_output_embeddings().bias = None  # which TRL asks for, and PEFT's token rows lack
    task = experiment.train.task
    build = (
        _without_reference
        if options.get("loss") in ("simpo", "orpo")
        else {"dpo": _dpo, "kto": _kto}.get(task)
    )
    with warnings.catch_warnings(action="ignore"):  # of what is experimental in TRL
        # TRL's trainers sum in fp32 whatever the model's type.
        loss_of = (
            build(model.float().train(), experiment, options)
            if build
            else _distill(model, experiment, options)
        )
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), eps=settings.eps, weight_decay=0)
    curve, metrics = Curve(model, [], [], [], None), defaultdict(list)

    def measure(batch):
        loss, values = loss_of(batch)
        for name, value in values.items():
            metrics[name].append(value)
        return loss

    for step in range(steps):
        curve.lr.append(cosine_rate(step + 1, settings, steps))
        optimizer.param_groups[0]["lr"] = curve.lr[-1]
        (loss := measure(batches.train(range(step * rows, (step + 1) * rows)))).backward()
        curve.loss.append(loss.item())
        curve.grad_norm.append(torch.nn.utils.clip_grad_norm_(weights, settings.clip_grad).item())
        optimizer.step()
        optimizer.zero_grad()
    held_out = measure(batches.eval(range(experiment.eval.steps * rows))).item()
    return dataclasses.replace(curve, eval_loss=held_out), metrics
