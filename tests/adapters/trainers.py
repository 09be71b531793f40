"""Tiny Hugging Face models with random weights, their data, and Trainers for them."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import lrsearch

WORDS = 24
ONE_BRANCH = {"strategy": "fixed", "envelope": "constant", "score": "raw", "quiet": True}
ARGUMENTS = {
    "output_dir": "trainer",
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 6,
    "num_train_epochs": 1,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "weight_decay": 0.1,
    "adam_epsilon": 1e-3,  # so that a wrong scale of the gradients shows, and rounding does not
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
}


@functools.cache
def tokenizer():
    words = {name: n for n, name in enumerate(["pad", "end", *map(str, range(2, WORDS))])}
    inner = Tokenizer(models.WordLevel(words, unk_token="pad"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="pad",
        eos_token="end",
        model_input_names=["input_ids", "attention_mask"],
    )


def rows(kind, count, seed=0):
    """Sequences of 3 to 9 words, so that batches differ in width and in their number of labels."""
    random, made = np.random.default_rng(seed), []
    for _ in range(count):
        ids = random.integers(2, WORDS, random.integers(3, 10)).tolist()
        labels = {
            "classes": ids[0] % 3,
            "tokens": [-100, *(word % 3 for word in ids[1:])],
            "causal": ids,
            "seq2seq": [*ids[: len(ids) // 2], 1],
        }
        made.append({"input_ids": ids, "labels": labels[kind], "unused": "text"})
    return made


@torch.random.fork_rng(devices=[])  # a Trainer shuffles by the seed that was set last
def model(kind, dropout=0.0, width=16):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": width, "intermediate_size": width}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    if kind == "causal":
        config = hf.LlamaConfig(**sizes, eos_token_id=1, tie_word_embeddings=True)
        return hf.LlamaForCausalLM(config)
    if kind == "seq2seq":
        config = hf.T5Config(
            **{"vocab_size": WORDS, "d_model": width, "d_kv": 8, "d_ff": width, "num_layers": 1},
            **{"num_heads": 2, "dropout_rate": dropout, "decoder_start_token_id": 0},
        )
        return hf.T5ForConditionalGeneration(config)
    config = hf.BertConfig(
        **sizes,
        max_position_embeddings=16,
        num_labels=3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    heads = {"classes": hf.BertForSequenceClassification, "tokens": hf.BertForTokenClassification}
    return heads[kind](config)


def trainer(kind="classes", cls=None, parts=(), **arguments):
    """26 training rows make 7 batches, the last of them short. `parts` go to the constructor."""
    arguments = ARGUMENTS | arguments
    collators = {
        "classes": hf.DataCollatorWithPadding,
        "tokens": hf.DataCollatorForTokenClassification,
    }
    parts = dict(parts)
    own = {
        "model": None if parts.keys() & {"model", "model_init"} else model(kind),
        "data_collator": collators.get(kind, hf.DataCollatorForSeq2Seq)(tokenizer()),
        "train_dataset": rows(kind, 26),
        "eval_dataset": rows(kind, 10, seed=1),
        "processing_class": tokenizer(),
    }
    if kind == "seq2seq":
        own["data_collator"].model = own["model"]  # it adds the decoder's inputs
        return (cls or hf.Seq2SeqTrainer)(
            args=hf.Seq2SeqTrainingArguments(**arguments), **own | parts
        )
    return (cls or hf.Trainer)(args=hf.TrainingArguments(**arguments), **own | parts)


FORKS = {"strategy": "greedy", "envelope": "constant", "score": "raw", "horizon": 1.4}
FORKS |= {"gammas": [1], "space": {"twin": {"choices": [0, 1], "apply": lambda state, _: None}}}
"""Two branches that train alike, so that each is taken out of the loop and loaded again."""


def search(trainer, **settings):
    return lrsearch.search(task=lrsearch.from_trainer(trainer), **{"quiet": True} | settings)


def assert_same_weights(ours, theirs, tolerance=0):
    torch.testing.assert_close(dict(ours), dict(theirs), atol=tolerance, rtol=0)


def assert_follows(trainer, tolerance=0, **settings):
    """One branch ends as `train()` does, and its last scores are those of `evaluate()`."""
    result = search(trainer, **ONE_BRANCH | settings)
    assert (len(result.branches) > len(result.rounds) > 1) == ("space" in settings)
    hf.set_seed(trainer.args.seed)
    trainer.train()
    assert_same_weights(result.state_dict("latest"), trainer.model.state_dict(), tolerance)
    assert_same_scores(result.history.iloc[-1], trainer.evaluate(), max(tolerance, 1e-4))
    return result


def assert_same_scores(ours, theirs, tolerance=1e-4):
    timings = ("runtime", "per_second", "preparation_time", "epoch", "num_tokens")
    wanted = {
        name.replace("eval_", "valid_", 1): value
        for name, value in theirs.items()
        if not name.endswith(timings) and isinstance(value, float)
    }
    assert wanted
    assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=tolerance)
