"""Loading models, and their losses against transformers' own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.tiny_models import save_model, sums, tiny_model, tiny_tokenizer, write_csv
from trainer.errors import CheckpointError, ConfigError, DataError
from trainer.task import Sampling
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.classify import Classify
from trainer.tasks.hf.pretrained import Pretrained
from trainer.tasks.seq2seq import Seq2Seq

PAIR = {"prompt": "prompt", "response": "response"}
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def some_rows(task):
    return task.collate(task.dataset("train").__getitems__([0, 1, 2, 3, 4]))


def loss_and_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_loss_is_the_models_own(task):
    batch, model = some_rows(task), task.build_model()
    ours = loss_and_gradients(model, task.loss(model, batch))
    assert all(gradient is not None for gradient in ours[1].values())  # as DDP requires
    batch.pop("positions", None)
    torch.testing.assert_close(ours, loss_and_gradients(model, model(**batch).loss))


def other_model(folder, model_class, **settings):
    tokenizer = tiny_tokenizer("llama")
    config = model_class.config_class(vocab_size=len(tokenizer), eos_token_id=1, **settings)
    return save_model(folder, model_class, config, tokenizer)


@pytest.mark.parametrize("extras", [{}, {"lora": 2, "gradient_checkpointing": True}])
@pytest.mark.parametrize(
    ("task", "kind"), [(CausalLM, "gpt2"), (CausalLM, "llama"), (Seq2Seq, "t5"), (Seq2Seq, "bart")]
)
def test_skipping_unlabelled_logits_changes_no_gradient(models, sums_file, task, kind, extras):
    task = task(models(kind), sums_file, **PAIR, **extras)
    assert_loss_is_the_models_own(task)
    assert task.skips_logits


def test_the_projection_sees_labelled_positions_only(models, sums_file):
    task = CausalLM(models("gpt2"), sums_file, **PAIR)
    batch, model, shapes = some_rows(task), task.build_model(), []
    model.lm_head.register_forward_hook(lambda layer, inputs, out: shapes.append(out.shape[:2]))
    task.loss(model, batch)
    model(batch["input_ids"])
    assert shapes == [(1, (batch["labels"] != -100).sum()), batch["input_ids"].shape]


def test_capped_logits_are_still_capped(tmp_path, sums_file):
    own = {"num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 0.05}
    task = CausalLM(other_model(tmp_path, hf.Gemma2ForCausalLM, **SIZES, **own), sums_file, **PAIR)
    assert_loss_is_the_models_own(task)
    assert task.skips_logits


def test_a_model_with_a_further_term_keeps_its_own_loss(tmp_path, sums_file):
    own = {"num_key_value_heads": 2, "num_local_experts": 2, "output_router_logits": True}
    task = CausalLM(other_model(tmp_path, hf.MixtralForCausalLM, **SIZES, **own), sums_file, **PAIR)
    assert_loss_is_the_models_own(task)
    assert "the model's own" in task.describe()["loss"]


def test_a_model_that_does_not_shift_its_labels_still_learns_the_next_token(tmp_path, sums_file):
    own = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    task = CausalLM(other_model(tmp_path, hf.BartForCausalLM, **own), sums_file, **PAIR)
    batch, model = some_rows(task), task.build_model().eval()
    logits = model(batch["input_ids"], use_cache=False).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])
    torch.testing.assert_close(task.loss(model, batch), expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bert", {}), ("bert", {"label": "score"}), ("gpt2", {}), ("llama", {"lora": 2}), ("t5", {})],
)
def test_a_classifier_has_the_models_loss_whatever_the_padding(
    models, reviews_file, kind, settings
):
    task = Classify(models(kind), reviews_file, **settings)
    assert_loss_is_the_models_own(task)
    model, rows = task.build_model(), task.dataset("train").__getitems__(range(5))
    alone = torch.stack([task.loss(model, task.collate([row])) for row in rows])
    torch.testing.assert_close(task.loss(model, task.collate(rows)), alone.mean())


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_text_may_be_empty_or_spell_a_special_token(models, tmp_path, kind):
    rows = [{"text": text, "label": text[:1] or "none"} for text in ("so <s>bad</s> good", "a", "")]
    task = Classify(models(kind), write_csv(tmp_path / "a.csv", rows), val_fraction=0)
    batch = task.collate(task.dataset("train").__getitems__(range(3)))
    assert task.loss(task.build_model(), batch).isfinite()


def test_a_head_of_another_size_is_replaced_and_half_precision_is_widened(tmp_path, reviews_file):
    folder = tiny_model(tmp_path, "bert", num_labels=5)
    before = hf.AutoModelForSequenceClassification.from_pretrained(folder).bfloat16()
    before.save_pretrained(folder)
    task = Classify(folder, reviews_file)
    model = task.build_model()
    assert (model.classifier.out_features, model.dtype, model.training) == (3, torch.float32, True)
    assert model.bert.pooler.dense.weight.equal(before.bert.pooler.dense.weight.float())
    assert task.describe()["new layers"] == "classifier"


def test_lora_trains_and_saves_the_layers_that_the_base_lacks(tmp_path, reviews_file):
    folder = other_model(tmp_path, hf.BertForMaskedLM, **SIZES)  # which has no pooler
    task = Classify(folder, reviews_file, lora=2, lora_targets=["query"])
    model = task.build_model()
    saved = task.weights_to_save(model)
    assert saved.keys() == {name for name, p in model.named_parameters() if p.requires_grad}
    assert len(saved) == 6
    assert all(sum(part in key for key in saved) == 2 for part in ("query", "pooler", "classifier"))


@pytest.mark.parametrize(("task", "kind"), [(CausalLM, "gpt2"), (Seq2Seq, "t5")])
def test_generating_in_batches_equals_generating_alone(tmp_path, task, kind):
    folder = tiny_model(tmp_path / "model", kind, initializer_range=1.0, initializer_factor=5.0)
    path = write_csv(tmp_path / "a.csv", [{"prompt": row["prompt"]} for row in sums(6)])
    task = task(folder, "unread.csv", **PAIR)
    model, tokenizer, expected = task.build_model().eval(), task.tokenizer, []
    for row in sums(6):
        ids = tokenizer(row["prompt"] + "\n" * (kind == "gpt2"), return_tensors="pt").input_ids
        written = model.generate(ids, max_new_tokens=4, do_sample=False, pad_token_id=0)
        expected.append(tokenizer.decode(written[0, -4:], skip_special_tokens=True))
    rows = task.predict_file(model, path, Sampling(max_new_tokens=4))
    assert [row["predicted_text"] for row in rows] == expected
    assert len(set(expected)) > 1


def test_generation_stays_within_the_models_positions(models):
    task = CausalLM(models("gpt2"), "unread.txt")
    model = task.build_model()
    assert task.predict_text(model, "one " * 200, Sampling(max_new_tokens=3))
    drawn = {task.predict_text(model, "", Sampling(3, temperature=2.0)) for _ in range(3)}
    assert len(drawn) > 1
    with pytest.raises(ConfigError, match="at most 63 tokens"):
        task.predict_text(model, "one", Sampling(max_new_tokens=64))


@pytest.mark.parametrize(
    ("task", "kind", "settings", "message"),
    [
        (CausalLM, "t5", {}, "Use task=seq2seq"),
        (CausalLM, "bert", {}, "use task=classify"),
        (CausalLM, "gpt2", {"messages": "messages"}, "needs a chat template"),
        (Seq2Seq, "gpt2", {}, "use task=causal_lm"),
        (Classify, "bert", {"max_length": 65}, "at most 64 tokens"),
        (Classify, "bert", {"revision": "main"}, "is a folder"),
        (Classify, "bert", {"lora": 2, "lora_targets": ["q_proj"]}, "Choose from: query, key"),
    ],
)
def test_a_model_that_cannot_do_it_is_refused(models, reviews_file, task, kind, settings, message):
    with pytest.raises((ConfigError, DataError), match=message):
        task(models(kind), reviews_file, **settings).build_model()


def test_a_model_that_can_see_the_answer_is_refused(tmp_path):
    folder = other_model(tmp_path, hf.RobertaForMaskedLM, **SIZES)
    with pytest.raises(ConfigError, match="reads text in both directions"):
        CausalLM(folder, "unread.txt").build_model()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "cannot be loaded"),
        ("model.safetensors", None, "cannot be loaded"),
        ("model.safetensors", "version https://git-lfs", "cannot be loaded"),
        ("tokenizer*", None, "has no tokenizer"),
    ],
)
def test_a_broken_folder_gets_a_short_message(
    models, reviews_file, tmp_path, name, content, message
):
    folder = shutil.copytree(models("bert"), tmp_path / "model")
    for path in folder.glob(name):
        path.unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(DataError, match=f"task.model: .*{message}"):
        Classify(str(folder), reviews_file).build_model()


def test_weights_or_tokens_that_do_not_fit_the_model_are_refused(models, reviews_file, tmp_path):
    folder = shutil.copytree(models("bert"), tmp_path / "model")
    tiny_tokenizer("gpt2").save_pretrained(folder)
    task = Classify(str(folder), reviews_file)
    with pytest.raises(DataError, match="the model knows only"):
        task.build_model()
    shutil.copy(Path(models("gpt2"), "model.safetensors"), folder)
    with pytest.raises(DataError, match="do not fit its config"):
        task.build_model()


def test_a_checkpoint_cannot_write_outside_the_cache():
    with pytest.raises(CheckpointError, match="bad name"):
        Pretrained("owner/model", None).restore({"../config.json": b"{}"})


def test_a_lora_run_keeps_its_revision_when_the_hub_moves_on(tmp_path, sums_file, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, seed):
        tiny_model(repository / "snapshots" / commit, "gpt2", seed=seed)
        (repository / "refs/main").write_text(commit)

    def new_task(**settings):
        return CausalLM("owner/tiny", sums_file, lora=2, **PAIR, **settings)

    publish("a" * 40, seed=1)
    trained = new_task()
    fingerprint, table = trained.fingerprint(), trained.build_model().get_input_embeddings().weight
    publish("b" * 40, seed=2)
    assert new_task().fingerprint() != fingerprint == new_task(revision="a" * 40).fingerprint()
    (restored := new_task()).restore(trained.assets())
    assert restored.build_model().get_input_embeddings().weight.equal(table)


# In a process of its own, because the Hub's address is read when its client is imported.
ASK_THE_HUB = """
import http.server, os, threading

class NoSuchRepository(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

server = http.server.HTTPServer(("127.0.0.1", 0), NoSuchRepository)
threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"

from trainer.errors import DataError
from trainer.data.table import Table
from trainer.tasks.hf.pretrained import Pretrained

def ask():
    for load in (lambda: Pretrained("a/b", None).config, lambda: Table("hf://a/b", "task.val")):
        try:
            load()
        except DataError as error:
            print(error)

ask()
server.shutdown()
server.server_close()
ask()
"""


def test_an_unknown_name_or_no_network_gets_one_line(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", ASK_THE_HUB]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stderr == ""
    expected = ["Check the spelling"] * 2 + ["cannot be reached"] * 2
    for line, message in zip(done.stdout.splitlines(), expected, strict=True):
        assert message in line
