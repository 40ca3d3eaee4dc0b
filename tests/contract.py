"""What every task promises of every model, checked against plain transformers.

A task joins with an entry in `TASKS`: its data, and how plain transformers scores and answers.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf

import trainer
from tests.release.answers import evaluation, printed
from tests.tiny_models import reviews, sums, write_jsonl
from trainer.checkpoint import load_weights
from trainer.tasks.hf.source import quiet

NEW_TOKENS = 4
SHORT_RUN = [
    *("device=cpu", "log.to=[]", "eval.every=null", "sched=constant"),
    *("train.steps=2", "train.batch_size=3", "checkpoint.every=1"),
]


def classifier_loss(model, tokenizer, row):
    label = torch.tensor([model.config.label2id[row["label"]]])
    return model(**tokenizer(row["text"], return_tensors="pt"), labels=label).loss, 1


def classifier_answer(model, tokenizer, row):
    best = model(**tokenizer(row["text"], return_tensors="pt")).logits.argmax()
    return {"predicted_label": model.config.id2label[int(best)]}


def causal_loss(model, tokenizer, row):
    prompt = tokenizer(row["prompt"] + "\n").input_ids
    response = tokenizer(row["response"], add_special_tokens=False).input_ids
    response.append(tokenizer.eos_token_id)
    labels = torch.tensor([[-100] * len(prompt) + response])
    return model(torch.tensor([prompt + response]), labels=labels).loss, len(response)


def seq2seq_loss(model, tokenizer, row):
    inputs = tokenizer(row["prompt"], text_target=row["response"], return_tensors="pt")
    return model(**inputs).loss, inputs["labels"].numel()


def written_answer(model, tokenizer, row, new_tokens=NEW_TOKENS):
    """The call that docs/fine-tuning.md gives."""
    continues = not model.config.is_encoder_decoder
    inputs = tokenizer(row["prompt"] + ("\n" if continues else ""), return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)[0]
    start = inputs["input_ids"].shape[1] if continues else 0
    return {"predicted_text": tokenizer.decode(tokens[start:], skip_special_tokens=True)}


@dataclass(frozen=True)
class Contract:
    auto: type
    rows: Callable
    loss: Callable  # It gives a row's mean loss and its weight.
    answer: Callable  # It gives the fields that `predict` adds to a row.
    settings: tuple = ()
    predict_flags: tuple = ()


WRITES = (f"--max-new-tokens={NEW_TOKENS}",)
PAIR = ("task.prompt=prompt", "task.response=response")
TASKS = {
    "classify": Contract(
        hf.AutoModelForSequenceClassification, reviews, classifier_loss, classifier_answer
    ),
    "causal_lm": Contract(hf.AutoModelForCausalLM, sums, causal_loss, written_answer, PAIR, WRITES),
    "seq2seq": Contract(hf.AutoModelForSeq2SeqLM, sums, seq2seq_loss, written_answer, (), WRITES),
}


def check_contract(task, model, folder, *words):
    """Trains two steps and checks all that comes of them. Returns the loss as each gives it."""
    contract, run, resumed = TASKS[task], folder / "run", folder / "resumed"
    val = contract.rows(4, seed=1)
    val_file = write_jsonl(folder / "val.jsonl", val)
    data = [f"task.train={write_jsonl(folder / 'train.jsonl', contract.rows(6))}"]
    data += [f"task.val={val_file}", *contract.settings]
    chosen = [f"task={task}", f"task.model={model}", *data, *SHORT_RUN, *words]
    summary = trainer.run([*chosen, f"run_dir={run}"])
    trainer.run([f"resume={run}/checkpoints/step-00000001", f"run_dir={resumed}"])
    first, last = load_weights(run, 1), load_weights(run)
    assert any(not first[name].equal(last[name]) for name in last), "Nothing was trained."
    torch.testing.assert_close(load_weights(resumed), last, atol=0, rtol=0)
    del first, last

    scores = {key: value for key, value in summary.metrics.items() if key.startswith("val/")}
    evaluated = evaluation(run)
    # The last digit depends on how the weights are aligned in memory.
    torch.testing.assert_close({key: evaluated[key] for key in scores}, scores, rtol=1e-6, atol=0)

    printed("export", run, folder / "export")
    answers = printed("predict", run, "--input", val_file, *contract.predict_flags)
    with quiet(), torch.no_grad():
        plain, report = contract.auto.from_pretrained(folder / "export", output_loading_info=True)
        assert not any(report.values()), report
        tokenizer = hf.AutoTokenizer.from_pretrained(folder / "export")
        losses = [contract.loss(plain, tokenizer, row) for row in val]
        expected = [contract.answer(plain, tokenizer, row) for row in val]
    exported = sum(float(loss) * weight for loss, weight in losses) / sum(w for _, w in losses)
    torch.testing.assert_close(exported, scores["val/loss"], rtol=1e-5, atol=1e-5)
    for line, fields in zip(answers.splitlines(), expected, strict=True):
        assert json.loads(line).items() >= fields.items(), (line, fields)
    return {"run": scores["val/loss"], "eval": evaluated["val/loss"], "export": exported}
