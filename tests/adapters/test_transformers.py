"""The Hugging Face Trainer."""

import pickle
import re
import runpy

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

import anyloader as al
from anyloader import transforms as T
from tests.helpers import ROOT, start_script
from tests.jobs.common import initial_weights, samples

transformers = pytest.importorskip("transformers")

from anyloader.adapters.transformers import Trainer, TrainerMixin  # noqa: E402
from tests.jobs import transformers_parts as parts  # noqa: E402
from tests.jobs.transformers_parts import EPOCHS, SAMPLES, SEED, data, trainer  # noqa: E402

pytestmark = pytest.mark.xdist_group("transformers")

# The batches before each of these steps: an epoch's 5 steps take 9.
BEFORE = {parts.SAVED_AT: 13, parts.KILLED_AT: 17}


def unbroken(size=4, **options):
    options = {"shuffle": True, "seed": SEED, "num_epochs": EPOCHS, "num_workers": 0, **options}
    return [batch["pixel_values"] for batch in al.Loader(data(SAMPLES), size, **options)]


def assert_equal(found, expected):
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


def trained(folder, checkpoint=None, **options):
    made = trainer(folder, **options)
    made.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return made.model.seen


def assert_predicts(found, count, weights):
    (whole,) = al.Loader(data(count), count, seed=SEED, num_workers=0)
    logits = torch.from_numpy(whole["pixel_values"]).flatten(1) @ torch.as_tensor(weights)
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(whole["label"]))
    np.testing.assert_allclose(found[0], logits, atol=1e-5)
    assert found[1].tolist() == whole["label"].tolist()
    assert found[2]["test_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(True), GradientState._reset_state()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    place = tmp_path_factory.mktemp("transformers")
    code = "import runpy; runpy.run_module('tests.jobs.transformers_job', run_name='__main__')"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with start_script(code, place, env=environment, cwd=ROOT) as process:
        try:
            output = process.communicate(timeout=400)[1]
        finally:
            process.kill()
    assert output.count("ended with -9") == 3 and "Traceback" not in output, output
    return {
        folder.name: [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("*.pickle"))]
        for folder in place.iterdir()
    }


@pytest.mark.parametrize(("before", "after"), parts.RESUMED)
def test_a_killed_run_resumes_with_the_batches_of_an_unbroken_one(reports, tmp_path, before, after):
    def joined(ranks):
        return [np.concatenate(step) for step in zip(*(r["seen"] for r in ranks), strict=True)]

    killed, resumed = reports[f"killed on {before}"], reports[f"from {before} to {after}"]
    assert (len(killed), len(resumed)) == (before, after)
    assert_equal(joined(killed), unbroken()[: BEFORE[parts.KILLED_AT]])
    assert_equal(joined(resumed), unbroken()[BEFORE[parts.SAVED_AT] :])
    (whole := trainer(tmp_path, save_strategy="no")).train()
    np.testing.assert_allclose(resumed[0]["weights"], whole.model.weights.detach(), atol=1e-6)


@pytest.mark.parametrize("count", parts.EVALUATED)
@pytest.mark.parametrize("run", ["from 1 to 1", "from 2 to 2"])
def test_predictions_and_the_loss_count_each_sample_once(reports, run, count):
    for each in reports[run]:
        assert_predicts(each["predicted"][count], count, each["weights"])


def test_resuming_loads_no_earlier_batch_and_works_at_an_epochs_end(tmp_path):
    loaded = []
    noting = {"train_dataset": data(SAMPLES).map(lambda sample: loaded.append(1) or sample)}
    trained(tmp_path, given=noting, save_steps=1, max_steps=7)
    for step, batches in ((5, 9), (7, 13)):
        loaded.clear()
        seen = trained(tmp_path, step, given=noting, restore_callback_states_from_checkpoint=True)
        assert len(seen) == 27 - batches and len(loaded) == 4 * len(seen)


def test_another_batch_size_goes_on_with_the_next_sample(tmp_path):
    trained(tmp_path, max_steps=7)
    seen = np.concatenate(trained(tmp_path, 7, per_device_train_batch_size=2, max_steps=12))
    assert_equal(seen, np.concatenate(unbroken())[52 : 52 + len(seen)])
    assert len(seen) == 20


def test_a_checkpoint_of_other_data_is_refused_unless_the_position_is_left_out(tmp_path):
    stock = {"train_dataset": list(data(SAMPLES)), "data_collator": parts.stack}
    trained(tmp_path, given=stock, max_steps=7)
    with pytest.raises(ValueError, match="ignore_data_skip"):
        trained(tmp_path, 7)
    assert_equal(trained(tmp_path, 7, ignore_data_skip=True, max_steps=9), unbroken()[9:13])
    trained(tmp_path, max_steps=7)
    with pytest.raises(ValueError, match="seed was 5"):
        trained(tmp_path, 7, data_seed=6)


def test_the_arguments_choose_workers_seed_and_the_last_batch(tmp_path):
    options = {"per_device_train_batch_size": 8, "dataloader_drop_last": True, "data_seed": None}
    made = trainer(tmp_path, seed=3, dataloader_num_workers=1, save_strategy="no", **options)
    assert made.get_train_dataloader().dataset.loader.num_workers == 1
    made.train()
    assert_equal(made.model.seen, unbroken(8, seed=3, drop_last=True))


@pytest.mark.parametrize("collator", [None, parts.stack])
def test_the_model_never_gets_the_loaders_own_fields(tmp_path, collator):
    def chosen(count):
        return data(count).select("pixel_values", "label")

    given = {"train_dataset": chosen(SAMPLES), "data_collator": collator}
    made = trainer(tmp_path, given=given, remove_unused_columns=False, max_steps=2)
    assert_predicts(made.predict(chosen(11)), 11, initial_weights())
    made.train()
    assert_equal(made.model.seen, unbroken()[:4])


def test_mixed_batches_reach_the_model(tmp_path):
    mixed = samples(8).map(T.MixUp(num_classes=3)).rename(image="pixel_values")
    (batch,) = trainer(
        tmp_path, given={"train_dataset": mixed}, per_device_train_batch_size=8
    ).get_train_dataloader()
    (expected,) = al.Loader(mixed, 8, shuffle=True, seed=SEED, num_workers=0)
    assert batch.keys() == {"pixel_values", "labels"}
    assert_equal(batch["labels"].numpy(), expected["label"])


@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_stock_classifier_learns_mixed_labels_by_cross_entropy(tmp_path, accumulated):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=16, num_hidden_layers=1, num_labels=3, **sizes)
    model = transformers.ViTForImageClassification(config)
    images = np.random.default_rng(0).normal(size=(8, 3, 16, 16)).astype(np.float32)
    plain = al.from_arrays({"image": images, "label": np.arange(8) % 3})
    mixing = T.RandomChoice([T.MixUp(num_classes=3), T.MixUp(alpha=0.5, num_classes=3)])
    mixed, plain = (each.rename(image="pixel_values") for each in (plain.map(mixing), plain))

    def loss(dataset, **options):
        batches = list(al.Loader(dataset, 4, seed=SEED, num_workers=0, **options))[:accumulated]
        x, y = (np.concatenate([b[n] for b in batches]) for n in ("pixel_values", "label"))
        return torch.nn.functional.cross_entropy(model(torch.tensor(x)).logits, torch.tensor(y))

    options = {"use_cpu": True, "report_to": [], "max_steps": 1, "per_device_train_batch_size": 4}
    arguments = transformers.TrainingArguments(
        str(tmp_path), seed=SEED, gradient_accumulation_steps=accumulated, **options
    )
    made, expected = Trainer(model, arguments, train_dataset=mixed), loss(mixed, shuffle=True)
    assert made.train().training_loss == pytest.approx(expected.item(), rel=1e-5)
    found = made.evaluate(plain.subset(slice(4 * accumulated)))["eval_loss"]
    assert found == pytest.approx(loss(plain).item(), rel=1e-5)
    assert config.problem_type != "multi_label_classification"


def test_a_subclass_evaluates_several_datasets_batch_by_batch_without_bad_samples(tmp_path):
    class Subclass(TrainerMixin, transformers.Seq2SeqTrainer): ...

    def count(prediction, compute_result):
        counted.append(len(prediction.label_ids))
        return {"rows": sum(counted)} if compute_result else {}

    def fails_on_ones(sample):
        return sample | {"label": sample["label"] * (int(sample["label"] - 1) ** -1 != 0)}

    counted = []
    sets = {
        "a": data(11),
        "b": data(9).map(fails_on_ones).with_defaults(on_error="replace", max_failure_rate=1),
    }
    options = {"batch_eval_metrics": True, "dataloader_persistent_workers": True}
    arguments = transformers.Seq2SeqTrainingArguments(
        str(tmp_path), use_cpu=True, report_to=[], **options
    )
    made = Subclass(parts.Model(), arguments, eval_dataset=sets, compute_metrics=count)
    first = made.evaluate()
    assert (first["eval_a_rows"], first["eval_b_rows"]) == (11, 11 + 6)
    assert made.evaluate()["eval_a_loss"] == first["eval_a_loss"]
    assert made.get_eval_dataloader("a") is made.get_eval_dataloader("a")
    with pytest.raises(ZeroDivisionError, match="line up"):
        made.predict(sets["b"])


def test_what_cannot_work_says_what_to_write(tmp_path):
    masked = {"train_dataset": data(8).with_defaults(on_error="mask")}
    with pytest.raises(ValueError, match='on_error="replace"'):
        trained(tmp_path, given=masked)
    with pytest.raises(ValueError, match=r"'photo'.*rename"):
        trained(tmp_path, given={"train_dataset": data(8).rename(pixel_values="photo")})
    made = trainer(tmp_path)
    made.args.train_sampling_strategy = "group_by_length"
    with pytest.raises(ValueError, match="LengthBuckets"):
        made.train()


def test_the_example_resumes_to_the_loss_of_an_unbroken_run(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    main, losses = runpy.run_path(str(ROOT / "examples/train_transformers.py"))["main"], []
    for folder, steps in (("stopped", 13), ("stopped", 19), ("unbroken", 19)):
        main(tmp_path / folder, steps)
        losses.append(float(re.search(r"Loss (\S+), .* of 101 images", capsys.readouterr().out)[1]))
    assert losses[0] > losses[1] == pytest.approx(losses[2], abs=2e-4)
