import pytest
import torch

import lrsearch
from tests import tiny


@pytest.mark.parametrize("settings", [{"strategy": "lookahead"}, {"strategy": "pbt"}], ids=str)
def test_listed_epochs_are_kept_from_the_winning_lineage(settings):
    seen = {}

    class Note(lrsearch.Callback):
        def on_epoch_end(self, state):
            seen[state.branch, state.epoch] = state.model[0].weight.detach().clone()

    result = tiny.search(epochs=8, keep_epochs=[1, 6], callbacks=[Note()], **settings)
    lineage = result.history.query("lineage").set_index("step").branch
    for epoch in (1, 6):
        kept = result.state_dict(f"epoch-{epoch}")["0.weight"]
        assert torch.equal(kept, seen[lineage[12 * epoch], epoch])


def test_the_best_of_another_metric_is_kept_too():
    result = tiny.greedy(epochs=4, metrics=["accuracy"], keep_best_of=["accuracy"])
    scores = lrsearch.test(result, split="valid", weights="best-valid_accuracy")
    assert scores["valid_accuracy"] == result.history.valid_accuracy.max()


def test_the_average_of_the_best_is_evaluated_at_the_end():
    task = tiny.make_task()
    result = tiny.greedy(task, epochs=5, average_best=3)
    tops = [result.state_dict(f"top-{place}") for place in (1, 2, 3)]
    losses = []
    for weights in [*tops, result.state_dict("average")]:
        task.model.load_state_dict(weights)
        losses.append(tiny.valid_loss(task.model, task))
    expected = [*result.history.valid_loss.nsmallest(3), result.summary["average"]["valid_loss"]]
    assert losses == pytest.approx(expected)
    torch.testing.assert_close(task.model[0].weight.data, sum(t["0.weight"] for t in tops) / 3)


def test_disk_use_does_not_grow_with_the_rounds():
    result = tiny.greedy(epochs=12, steps_per_epoch=2, valid_steps=1)
    assert len(list((result.folder / "checkpoints").iterdir())) <= 5


def test_a_users_model_is_rebuilt_only_when_it_is_given():
    found = tiny.greedy(epochs=1)
    loaded = lrsearch.load(found.folder)
    assert loaded.summary == found.summary
    with pytest.raises(lrsearch.InputError, match="model=model"):
        _ = loaded.model
    model = lrsearch.load(found.folder, model=tiny.make_task().model).model
    assert tiny.same_weights(model.state_dict(), found.state_dict())


def test_the_pause_between_epochs_is_taken(monkeypatch):
    rests = []
    monkeypatch.setattr("lrsearch.engine.stopping.Stopper.sleep", lambda _, s: rests.append(s))
    tiny.greedy(epochs=4, pause="2m", gammas=[0.2, 0.5, 1, 2, 3], valid_steps=1)
    assert rests == [120] * 3
