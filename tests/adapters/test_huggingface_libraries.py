"""The trainers of TRL and of sentence-transformers, against their own `train`."""

import peft
import pytest
import sentence_transformers as st
import torch
import transformers as hf
import trl
from datasets import Dataset
from sentence_transformers.sentence_transformer import losses

from tests.adapters import trainers
from tests.adapters.trainers import assert_follows, model, rows, tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]
ARGUMENTS = trainers.ARGUMENTS | {"bf16": False, "gradient_accumulation_steps": 2}
FORKS = trainers.FORKS | {"horizon": 0.5}


def texts(count, seed):
    return [" " + " ".join(map(str, row["input_ids"])) for row in rows("causal", count, seed)]


def with_lora(kind, arguments, columns, base=None):
    train, valid = (
        Dataset.from_dict({name: texts(count, seed + n) for n, name in enumerate(columns)})
        for count, seed in ((14, 0), (6, 10))
    )
    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    data = {"train_dataset": train, "eval_dataset": valid, "processing_class": tokenizer()}
    return kind(base or model("causal"), args=arguments, peft_config=adapter, **data)


def test_dpo_with_lora_goes_by_its_own_metric():
    arguments = trl.DPOConfig(**ARGUMENTS, logging_steps=1, gradient_checkpointing=False)
    given = with_lora(trl.DPOTrainer, arguments, ["prompt", "chosen", "rejected"])
    result = assert_follows(given, **FORKS, monitor="rewards/accuracies")
    assert result.summary["best_value"] == result.history["valid_rewards/accuracies"].max()
    assert result.history["train_rewards/margins"].abs().max() > 0


def test_a_sentence_embedding_whose_loss_has_weights_and_depends_on_the_shuffle():
    class WithNegatives(losses.SoftmaxLoss):
        def forward(self, features, labels):
            ranking = losses.MultipleNegativesRankingLoss(self.model)
            return super().forward(features, labels) + ranking(features, labels)

    model("classes", dropout=0.1).bert.save_pretrained("base")
    tokenizer().save_pretrained("base")
    encoder = st.SentenceTransformer("base", device="cpu")
    train, valid = (
        Dataset.from_dict(
            {"a": texts(n, seed), "b": texts(n, seed + 1), "label": [0, 1] * (n // 2)}
        )
        for n, seed in ((14, 0), (6, 10))
    )
    given = st.SentenceTransformerTrainer(
        encoder,
        st.SentenceTransformerTrainingArguments(**ARGUMENTS),
        train_dataset=train,
        eval_dataset=valid,
        loss=WithNegatives(encoder, 16, 2),
    )
    result = assert_follows(given, **FORKS)
    assert result.model.encode(["2 3"]).shape == (1, 16)


def test_sft_with_lora_on_a_quantized_model():
    pytest.importorskip("bitsandbytes")
    model("causal", width=64).save_pretrained("base")
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = hf.AutoModelForCausalLM.from_pretrained("base", quantization_config=config)
    given = with_lora(trl.SFTTrainer, trl.SFTConfig(**ARGUMENTS), ["text"], base)
    result = assert_follows(given, **FORKS, output="run")
    assert "valid_mean_token_accuracy" in result.history
    inputs = torch.tensor([[2, 3, 4]])
    given.model.load_state_dict(result.state_dict(), strict=False)
    assert torch.equal(result.model(inputs).logits, given.model.eval()(inputs).logits)
