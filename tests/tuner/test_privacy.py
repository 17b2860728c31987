"""Neither a saved adapter nor a serialised config reveals the calibration examples."""

import copy
import dataclasses
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import yaml
from peft import get_peft_model
from safetensors.torch import load_file

from gola_peft import GOLAConfig, drift, from_lora

from ..helpers import (
    TOKENS,
    build_gola,
    build_llama,
    build_tokenizer,
    build_trained_lora,
    get_trainable_parameters,
    train_model,
)

SECRET = "patient-4417"
TEXTS = [f"w{index} w{index + 1} w9 w8 w7 w6 {SECRET}" for index in range(3, 19)]
CONFIG_BUILDERS = {
    "from_lora": lambda **options: from_lora(build_trained_lora(build_llama()), **options),
    "GOLAConfig": GOLAConfig,
}


@pytest.fixture(params=CONFIG_BUILDERS)
def config(request):
    return CONFIG_BUILDERS[request.param](calibration=TEXTS, tokenizer=build_tokenizer())


@pytest.mark.parametrize("rehearsal_weight", [0, 1])
def test_saved_adapter_holds_only_ranks_and_progress(config, rehearsal_weight, tmp_path):
    config.rehearsal_weight = rehearsal_weight
    train_model(get_peft_model(build_llama(), config)).save_pretrained(tmp_path)
    tensor_names = {key.rpartition(".")[2] for key in load_file(tmp_path / "adapter_model.safetensors")}
    assert tensor_names - {"crucial"} == {"redundant", "gola_progress"}
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("rehearsal_weight", [0, 1])
def test_calibrated_weights_do_not_depend_on_examples(rehearsal_weight):
    """Ranks that were ordered by the examples' activations would identify their frequent tokens."""
    first_model, second_model = (
        build_gola(calibration=[{"input_ids": input_ids}], rehearsal_weight=rehearsal_weight)
        for input_ids in (TOKENS, TOKENS // 2)
    )
    torch.testing.assert_close(first_model.state_dict(), second_model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "serialize",
    [repr, vars, dataclasses.asdict, GOLAConfig.to_dict, pickle.dumps, lambda config: yaml.dump(config.calibration)],
)
def test_serialized_config_holds_no_example(config, serialize):
    assert SECRET not in str(serialize(config))


def test_copied_config_keeps_its_examples(config):
    assert drift(train_model(get_peft_model(build_llama(), copy.deepcopy(config)))) > 0


def test_unpickled_config_loads_checkpoint_and_raises_on_training(config):
    trained_model = train_model(get_peft_model(build_llama(), config))
    model = get_peft_model(build_llama(), pickle.loads(pickle.dumps(config)))
    with pytest.raises(RuntimeError, match="replay_buffer="):
        train_model(model)
    model.load_state_dict(trained_model.state_dict())
    input_ids = torch.arange(8)[None]
    assert torch.equal(model.eval()(input_ids).logits, trained_model.eval()(input_ids).logits)


def test_unpickled_model_has_no_examples_and_raises_on_training(config):
    pickled_model = pickle.dumps(get_peft_model(build_llama(), config))
    assert b"DistillationBatch" not in pickled_model
    with pytest.raises(RuntimeError, match="replay_buffer="):
        train_model(pickle.loads(pickled_model))


def test_spawned_process_receives_examples(config):
    model = get_peft_model(build_llama(), pickle.loads(ForkingPickler.dumps(config)))
    assert drift(train_model(pickle.loads(ForkingPickler.dumps(model)))) > 0


def test_lightning_hyperparameters_hold_no_example(config, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, config, model):
            super().__init__()
            self.save_hyperparameters()
            self.model = model.train()

        def training_step(self, input_ids):
            return self.model(input_ids=input_ids, labels=input_ids).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(get_trainable_parameters(self.model))

    task = Task(config, get_peft_model(build_llama(), config))
    lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path).fit(task, iter([TOKENS]))
    saved_files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {".ckpt", ".yaml"} <= {path.suffix for path in saved_files}
    assert not any(text in path.read_bytes() for path in saved_files for text in (b"w9 w8 w7", b"DistillationBatch"))
