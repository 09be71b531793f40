import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import lrsearch
from lrsearch.config import yaml
from tests.zoo.samples import build, everything, houses, photo, write_photos, write_scenes

TABLE = {"name": "table", "path": "houses.csv", "target": "price"}


def train(folder, **keys):
    """A run's folder, after a study that is too plain to search."""
    study = {"epochs": 2, "model": "mlp", "search": {"strategy": "fixed"}, "metrics": [], **keys}
    (folder / "study.yaml").write_text(yaml.dump(study), encoding="utf-8")
    return lrsearch.run(folder / "study.yaml", output=folder / "run").folder


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    write_photos(folder / "photos")
    (folder / "photos/red").rename(folder / "photos/=red")
    transforms = [{"name": "Resize", "size": 12}, {"name": "RandomCrop", "size": 8}]
    data = {"name": "image_folder", "path": "photos", "batch_size": 4, "transforms": transforms}
    run = train(folder, data=data, epochs=4)
    loader = build(folder, data=data).valid_loader
    inputs = everything(loader)[0]
    (folder / "photos").rename(folder / "moved")
    files = [loader.source.images[row].relative_to(folder / "photos") for row in loader.rows]
    return run, [folder / "moved" / file for file in files], inputs


def test_images_are_prepared_as_in_validation_without_the_training_data(colours):
    run, files, inputs = colours
    table = lrsearch.predict(run, files, batch_size=3)
    assert list(table) == ["id", "label", "p_=red", "p_blue", "p_green"]
    assert list(table["label"]) == [file.parent.name for file in files]
    with torch.no_grad():
        expected = lrsearch.load(run).model(inputs).softmax(1)
    assert np.allclose(table.iloc[:, 2:], expected, atol=1e-6)


def test_a_folder_or_a_list_in_and_no_formula_out(colours, tmp_path):
    photo("red", (90, 70)).convert("CMYK").save(tmp_path / "=1+1.JPG")
    (tmp_path / "list.csv").write_text("file\n=1+1.JPG\n")
    assert list(lrsearch.predict(colours[0], tmp_path)["label"]) == ["=red"]
    lrsearch.predict(colours[0], tmp_path / "list.csv", output=tmp_path / "out/p.csv")
    assert (tmp_path / "out/p.csv").read_text().splitlines()[1].startswith("'=1+1.JPG,'=red,")


def test_bad_inputs_are_named(colours, tmp_path):
    run, files, _ = colours
    (tmp_path / "broken.png").touch()
    for inputs, keys, message in [
        (tmp_path / "none.png", {}, "none.png: there is no such file"),
        (tmp_path, {}, "broken.png: is not an image"),
        ([], {}, "nothing to predict"),
        (files, {"output": files[0]}, "would be overwritten"),
        (files, {"output": tmp_path}, "Cannot write"),
        (files, {"device": "gpu"}, "device: 'gpu' is not known"),
    ]:
        with pytest.raises(lrsearch.InputError, match=message):
            lrsearch.predict(run, inputs, **keys)


def test_rows_get_values_in_their_own_units_averaged_over_folds(tmp_path):
    (tmp_path / "houses.csv").write_text(houses(), encoding="utf-8")
    result = lrsearch.load(train(tmp_path, data=TABLE | {"batch_size": 4}, folds=2, epochs=8))
    frame = pd.read_csv(io.StringIO(houses()))
    new = frame.drop(columns="price").iloc[:, ::-1]
    new.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)

    table = lrsearch.predict(result, tmp_path / "new.csv")
    assert list(table["id"]) == list(frame["id"])
    assert (table["price"] - frame["price"]).abs().mean() < 0.3 * frame["price"].std()
    first, second = (lrsearch.predict(fold, new)["price"] for fold in result.folds)
    assert not np.allclose(first, second)
    assert np.allclose(table["price"], (first + second) / 2)
    with pytest.raises(lrsearch.InputError, match="has no column 'area'"):
        lrsearch.predict(result, new.drop(columns="area"))


@pytest.mark.parametrize("keys", [{"size": 16}, {"transforms": {"name": "RandomCrop", "size": 16}}])
def test_masks_come_at_their_images_size_with_the_training_values(tmp_path, keys):
    scenes = write_scenes(tmp_path / "scenes", values=(3, 9))
    data = {"name": "image_masks", "path": "scenes", "batch_size": 2, **keys}
    run = train(
        tmp_path,
        data=data,
        model={"name": "unet", "channels": [8]},
        optimizer={"lr": 0.03},
        epochs=6,
    )
    table = lrsearch.predict(run, scenes / "images", output=tmp_path / "out.csv")
    predicted, true = (
        np.array(Image.open(p)) for p in (tmp_path / table["mask"][0], scenes / "masks/0.png")
    )
    assert (predicted == true).mean() > 0.9
    assert table["share_9"][0] == pytest.approx((predicted == 9).mean())


def test_the_studys_own_code_runs_only_with_trust(tmp_path):
    (tmp_path / "houses.csv").write_text(houses(), encoding="utf-8")
    run = train(tmp_path, data=TABLE, model="torch.nn.Linear")
    with pytest.raises(lrsearch.InputError, match="trust=True"):
        lrsearch.predict(run, tmp_path / "houses.csv")
    assert len(lrsearch.predict(run, tmp_path / "houses.csv", trust=True)) == 60
