"""Tasks whose data and starting weights involve no random numbers, so they never vary."""

import torch
from torch import nn

import lrsearch


def waves(*shape, phase=0.0):
    return torch.arange(torch.Size(shape).numel()).mul(2.39).add(phase).sin().reshape(shape)


def with_fixed_weights(model):
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(waves(*parameter.shape, phase=number) / 2)
    return model


def network(width):
    return with_fixed_weights(nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1)))


def loaders():
    x = waves(2, 128).T * torch.linspace(0.5, 1.5, 128)[:, None]
    rows = list(zip(x, x.sum(1, keepdim=True).sin(), strict=True))
    return torch.utils.data.DataLoader(rows[:96], 8), torch.utils.data.DataLoader(rows[96:], 8)


def plain(width=3):
    model = network(width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return lrsearch.Task(model, optimizer, nn.MSELoss(), *loaders())


def trainer():
    import transformers as hf

    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    config = hf.BertConfig(**sizes, num_attention_heads=1, max_position_embeddings=4)
    model = with_fixed_weights(hf.BertForSequenceClassification(config))
    model.bert.embeddings.requires_grad_(False)
    rows = [{"input_ids": [n % 8, n * 3 % 7, n % 5], "labels": n % 8 // 4} for n in range(64)]
    arguments = hf.TrainingArguments(
        "trainer-output",
        num_train_epochs=4,
        learning_rate=0.01,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        report_to="none",
        use_cpu=True,
    )
    made = hf.Trainer(model, arguments, train_dataset=rows[:48], eval_dataset=rows[48:])
    return lrsearch.from_trainer(made)


def lightning():
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(3)

        def training_step(self, batch, batch_idx):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    train, valid = loaders()
    return lrsearch.from_lightning(Regressor(), train_loader=train, valid_loader=valid)
