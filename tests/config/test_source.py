import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrsearch import InputError
from lrsearch.config import yaml
from lrsearch.config.resolved import resolved
from lrsearch.config.source import StudySource

HEAD = "epochs: 3\ntask: train.py:make\n"


def study_of(text, *assignments):
    Path("s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return StudySource.read(Path("s.yaml")).with_assignments(assignments).validate()


def faults_of(text, *assignments):
    with pytest.raises(InputError) as caught:
        study_of(text, *assignments)
    return str(caught.value).splitlines()


def test_yaml_is_read_as_version_1_2():
    study = study_of(HEAD + "name: no\nclip_norm: 1e-3\nseed: 010\ndeterministic: yes")
    assert (study.name, study.clip_norm, study.seed, study.deterministic) == ("no", 1e-3, 10, True)


def test_all_faults_come_at_once_with_file_line_key_and_a_suggestion():
    text = HEAD + "monitr: x\nsearch:\n  strategy: gredy\n  gammas:\n    - 1\n    - 0\npatience: 3"
    assert sorted(faults_of(text)) == [
        "s.yaml:3: monitr: unknown key; did you mean 'monitor'?",
        "s.yaml:5: search.strategy: 'gredy' is not known; did you mean 'greedy'?",
        "s.yaml:8: search.gammas[1]: should be greater than 0, not 0",
        "s.yaml:9: patience: unknown key; did you mean 'search.patience'?",
    ]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("epochs: 4", "s.yaml:3: epochs: is a duplicate of the key on line 1"),
        ("search:\n\tpatience: 3", "s.yaml:4: has a tab"),
        ("seed: !!python/object/apply:os.getpid []", "s.yaml:3: seed: has the unknown tag"),
        ("seed: !env SEED", "s.yaml:3: seed: has the unknown tag !env"),
        ("search: {gammas: [1, 2}", "s.yaml:3: is not valid YAML"),
        ("seed: !!int many", "s.yaml:3: seed: is no int"),
        ("search: {<<: 3}", "s.yaml:3: is not valid YAML"),
        ("seed: true", "seed: should be a number"),
        ("search: {gammas: [.nan]}", "search.gammas[0]: should be"),
        ("search: {gammas: []}", "search.gammas: must not be empty"),
        ("search: {budget: 0.5}", "search.budget: is counted in full runs and must be at least 1"),
        ("max_time: '1:30'", "max_time: should be a duration"),
        ("max_time: 1h 30", "max_time: should be a duration"),
        ("search: {budget: soon}", "search.budget: should be a duration"),
        ("search: {space: {momentum: {choices: []}}}", "space.momentum.choices: must not be empty"),
        (
            "search: {space: {momentum: {low: 1, high: 0}}}",
            "space.momentum: the bounds are the wrong",
        ),
        ("search: {space: {eps: {low: 0, high: 1, log: true}}}", "needs bounds above 0"),
        ("search: {strategy: fixed, gammas: [2]}", "does not apply to strategy fixed"),
        ("search: {envelope: step}", "search.envelope.milestones: is required"),
        ("search: {gammas: {low: 1, high: 2, count: 1000000000}}", "search.gammas.count"),
        ("data: digits", "s.yaml:3: data:"),
    ],
)
def test_a_bad_study_is_refused_with_its_cause(text, fault):
    [found] = faults_of(HEAD + text)
    assert fault in found


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)
)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("#" * 2**20, "over the limit of 256 KiB"),
        ("a: " + "[" * 50_000, "nested over 32 deep"),
        ("a: &a [*a]", "aliases expand"),
        (LAUGHS, "aliases expand"),
        ("", "is not a study"),
        ("\x00\x01\x02", "is not valid YAML"),
    ],
    ids=["size", "depth", "cycle", "laughs", "empty", "binary"],
)
def test_limits(text, fault):
    assert fault in faults_of(text)[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(encoding):
    assert study_of((HEAD + "name: café\n").replace("\n", "\r\n").encode(encoding)).name == "café"


def test_quoted_numbers_and_pasted_spaces_mean_what_they_look_like():
    text = (
        'epochs:\xa03\ndata: digits\nmodel: mlp\noptimizer:\n\xa0\xa0name: sgd\n  momentum: "0.9"'
    )
    assert study_of(text + "\n  nesterov: no").optimizer.arguments == {
        "momentum": 0.9,
        "nesterov": False,
    }


TABLE = "epochs: 3\nmodel: mlp\ndata:\n  name: table\n  path: x.csv\n  target: y\n  valid: "


@pytest.mark.parametrize(
    ("text", "valid"), [('"0.25"', 0.25), ("25%", 0.25), ("0,25", 0.25), ('"2024"', "2024")]
)
def test_a_share_in_quotes_is_no_path(text, valid):
    assert study_of(TABLE + text).data.valid == valid


def test_asking_for_no_validation_is_refused_but_a_resolved_study_opens():
    assert "s.yaml:7: data.valid: is empty, but a search needs" in faults_of(TABLE + "null")[0]
    stored = resolved(study_of(TABLE.removesuffix("valid: ")))
    assert stored["data"]["valid"] is None
    assert resolved(study_of(yaml.dump(stored))) == stored


def test_a_study_pasted_with_its_markdown_fence():
    assert study_of(f"```yaml\n{HEAD}```\n").epochs == 3


def test_anchors_and_merges_work():
    text = HEAD + "search:\n  space:\n    a: &r {low: 1, high: 2}\n    b: {<<: *r, high: 3}"
    merged = study_of(text).search.space["b"]
    assert (merged.low, merged.high) == (1, 3)


def test_assignments_override_the_file_and_own_their_faults():
    study = study_of(
        HEAD,
        "search.gammas=[0.3,1,3]",
        "search.space.model.dropout.choices=[0,0.1]",
        "search.space.model.hidden=[8,16]",
        "task.width=3",
    )
    assert study.search.gammas == (0.3, 1, 3)
    assert study.search.space["model.dropout"].choices == (0, 0.1)
    assert study.search.space["model.hidden"].choices == (8, 16)
    assert study.task.arguments == {"width": 3}
    assert faults_of(HEAD, "epochs=0")[0].startswith("--set: epochs:")
    assert "KEY=VALUE" in faults_of(HEAD, "epochs")[0]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90", 90), ("1h30m", 5400), ("2:00:05", 7205), ("2 days", 172_800), ("0.01m", 0.6)],
        *[("30 Mins 1 Hour", 5400), ("1h1h", 7200), ("1.5secs", 1.5), ("100:00:00", 360_000)],
    ],
)
def test_durations(text, seconds):
    assert study_of(f"{HEAD}max_time: {text}").max_time == seconds


positive = st.floats(1e-6, 1e3)


@settings(max_examples=15)
@given(
    st.fixed_dictionaries(
        {"epochs": st.integers(1, 999), "data": st.just("digits"), "model": st.just("mlp")},
        optional={
            "name": st.text(min_size=1),
            "max_time": st.sampled_from([3, "2h"]),
            "metrics": st.sampled_from(["accuracy", ["f1", "auroc"], {"hits": "accuracy"}]),
            "search": st.fixed_dictionaries(
                {"strategy": st.sampled_from(["greedy", "lookahead", "pbt"])},
                optional={
                    "gammas": st.lists(positive, min_size=1, max_size=4),
                    "budget": st.sampled_from([1, 2.5, "90m"]),
                    "bracket": st.sampled_from([True, False, {"factor": 2}]),
                    "envelope": st.sampled_from(["cosine", {"name": "step", "milestones": [2]}]),
                    "pruner": st.sampled_from(["none", {"name": "percentile", "percentile": 30}]),
                    "space": st.just({"momentum": [0.5, 0.9], "eps": {"gammas": [2]}}),
                },
            ),
        },
    )
)
def test_a_resolved_study_round_trips_through_yaml(data):
    first = resolved(StudySource(data, Path()).validate())
    again = StudySource(yaml.Document(yaml.dump(first), "resolved").data, Path()).validate()
    assert resolved(again) == first == json.loads(json.dumps(first))
