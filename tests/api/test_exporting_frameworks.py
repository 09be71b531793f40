"""Exports of models that a Trainer or Lightning has trained."""

import pytest
import torch
from torch.utils.data import DataLoader

import lrsearch

pytestmark = pytest.mark.slow
ONE_EPOCH = {"strategy": "fixed", "epochs": 1}


def test_a_hugging_face_model_is_saved_with_its_tokenizer_and_an_adapter_leaves_nothing_behind():
    peft, hf = pytest.importorskip("peft"), pytest.importorskip("transformers")
    from tests.adapters import trainers

    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"])
    adapted = peft.get_peft_model(trainers.model("classes"), lora)
    loaders = (
        lambda: peft.PeftModel.from_pretrained(trainers.model("classes"), "served"),
        lambda: hf.AutoModelForSequenceClassification.from_pretrained("served"),
    )
    for model, load in zip((adapted, trainers.model("classes")), loaders, strict=True):
        result = trainers.search(trainers.trainer(parts={"model": model}), **ONE_EPOCH)
        folder = lrsearch.export(result, "served")
        assert (folder / "adapter_config.json").exists() == (model is adapted)
        text = hf.AutoTokenizer.from_pretrained("served")("3 4 5", return_tensors="pt")
        found = load().eval()(**text).logits
        assert torch.allclose(found, result.model(**text).logits)
        assert not torch.allclose(found, model.eval()(**text).logits)


def test_a_lightning_module_takes_what_its_validation_step_gave_it():
    pytest.importorskip("lightning")
    from tests.adapters import lightning_modules

    class Pooling(lightning_modules.Plain):
        def forward(self, x):
            return super().forward(x.mean(1))

    class Sequences(lightning_modules.Data):
        def setup(self, stage):
            lengths = (2, 2, 5, 3, 2, 2, 2, 2, 2)
            batches = [(torch.randn(4, length, 4), torch.randint(2, (4,))) for length in lengths]
            self.parts = dict.fromkeys(("train", "valid", "test"), DataLoader(batches, None))

    result = lightning_modules.search(Pooling(), Sequences(), **ONE_EPOCH)
    program = torch.export.load(lrsearch.export(result, "served") / "model.pt2").module()
    for x in (torch.randn(1, 9, 4), torch.randn(99, 2, 4)):
        assert torch.allclose(program(x), result.model(x))
