"""Hydra picks the files and our code merges them. The result is that of `hydra.compose`.

The cases keep clear of the differences that docs/config.md lists. HYDRA_CASES asks for more.
"""

import os
import re
from collections import Counter
from dataclasses import dataclass

import hydra
import yaml
from hydra.errors import HydraException
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tests.toys import ROOT
from trainer.config.compose import compose
from trainer.config.context import ConfigContext
from trainer.config.interpolation import register_resolvers
from trainer.config.roles import TaskDeclaration
from trainer.errors import TrainerError

CASES = int(os.environ.get("HYDRA_CASES", "24"))
PACKAGED = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
OPTIONS = ["one", "two"]
# The task takes any key, so through it the user's own keys reach the result.
TASK = {"name": "a.B", **{key: f"${{oc.select:{key},null}}" for key in ("model", "data", "extra")}}
SHARED = {"size": 3, "part": {"a": 1, "n": {"b": 2}}}
SCALARS = [0, 7, -1, 0.5, 1e-8, True, None, "word", "two words", "5", "${shared.size}"]
SCALARS += ["x${shared.size}", "${seed}"]
# What Hydra lets through, and the trainer refuses on purpose.
REFUSALS = re.compile("has no default|is a single value|has no effect")


@dataclass
class Case:
    files: dict[str, str]
    words: list[str]
    has_primary: bool


def node(rng, depth=2, in_file=True):
    """A key's name decides its kind, since Hydra cannot merge a list with a mapping."""
    made = {}
    for key in rng.sample(["a", "b", "c", "l", "n", "m"][: 6 if depth else 4], rng.randint(1, 3)):
        if key in "nm":
            linked = rng.choice([None, "${shared.part}", "${shared.part}"])
            made[key] = node(rng, depth - 1, in_file) if rng.random() < 0.7 else linked
        elif key == "l":
            made[key] = [rng.choice(SCALARS) for _ in range(rng.randint(0, 3))]
        else:
            made[key] = "???" if in_file and rng.random() < 0.005 else rng.choice(SCALARS)
    return made


def top_values(rng, with_optim):
    values = {key: node(rng) for key in ("model", "data", "extra", "task") if rng.random() < 0.6}
    values |= {"seed": rng.randint(1, 9), "train": {"batch_size": rng.randint(1, 9)}}
    values |= {"optim": {"lr": rng.random()}} if with_optim else {}
    values = {key: value for key, value in values.items() if rng.random() < 0.8}
    return values | ({"extra": None} if rng.random() < 0.1 else {})


def text(rng, values, entries=(), overrides=(), package=None):
    """A file, with `_self_` anywhere in its defaults list, or left out."""
    entries = list(entries)
    if rng.random() < 0.6:
        entries.insert(rng.randint(0, len(entries)), "_self_")
    listed = {"defaults": [*entries, *overrides]} if entries or overrides else {}
    return (f"# @package {package}\n" if package else "") + yaml.safe_dump(listed | values)


def written(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    return "null" if value is None else repr(value)


def group_files(rng):
    """No file is used twice: Hydra's merge would then change one use along with the other."""
    groups = ("model/head", "part")
    files = {f"{group}/{name}": text(rng, node(rng)) for group in groups for name in OPTIONS}
    for name in OPTIONS:
        files[f"model/{name}"] = text(rng, node(rng), [{"head": rng.choice(OPTIONS)}])
        package = rng.choice([None, None, "extra.n", "_global_"])
        values = top_values(rng, with_optim=False) if package == "_global_" else node(rng)
        extended = [f"below_{name}"] if not package and rng.random() < 0.5 else []
        files[f"data/below_{name}"] = text(rng, node(rng))
        files[f"data/{name}"] = text(rng, values, extended, package=package)
    return files


def make_case(rng):
    has_primary, files, words = rng.random() < 0.6, group_files(rng), []
    experiment = rng.choice(OPTIONS) if not has_primary or rng.random() < 0.6 else None
    listers = [None, *["main"] * 2 * has_primary, *["experiment"] * 2 * bool(experiment)]
    entries, overrides = {"main": [], "experiment": []}, []
    for key in ("model", "data", "part@task.m"):
        lister = rng.choice(listers)
        several = key == "data" and rng.random() < 0.2
        if lister:
            entries[lister].append({f"/{key}": OPTIONS if several else rng.choice(OPTIONS)})
        if lister == "main" and experiment and rng.random() < 0.4:
            overrides.append({f"override /{key}": rng.choice(OPTIONS)})
        if rng.random() < 0.5:
            words.append(f"{'' if lister else '+'}{key}={rng.choice(OPTIONS)}")
        elif lister and not several and not overrides and rng.random() < 0.2:
            words.append(f"~{key}")
        is_there = (lister or words) and f"~{key}" not in words
        if key == "model" and is_there and rng.random() < 0.4:
            words.append(f"model/head={rng.choice(OPTIONS)}")

    swaps_optim = rng.random() < 0.3
    words += [f"optim={rng.choice(['sgd', 'radam'])}"] * swaps_optim
    overrides += [{"override /optim": "adam"}] * (rng.random() < 0.3)
    for name in OPTIONS:
        values = top_values(rng, with_optim=not swaps_optim)
        values |= {} if has_primary else {"shared": SHARED}
        files[f"experiment/{name}"] = text(
            rng, values, entries["experiment"], overrides, "_global_"
        )
    files["task/own"] = yaml.safe_dump(TASK | {"size": "${shared.size}"})
    words.append("task=own")
    lists_experiment = not has_primary or rng.random() < 0.5
    if experiment:
        words.append(f"{'' if lists_experiment else '+'}experiment={experiment}")
    if has_primary:
        files |= primary_files(rng, entries["main"], lists_experiment)
    rng.shuffle(words)
    return Case(files, words + setting_words(rng), has_primary)


def primary_files(rng, entries, lists_experiment):
    """The primary config, and for Hydra alone one that spells out the defaults below it."""
    own = [group for group in ("optim", "sched") if rng.random() < 0.4]
    picks = {"optim": "sgd", "sched": "constant"}
    entries = [*entries, *({group: picks[group]} for group in own)]
    entries += [{"experiment": None}] * lists_experiment
    values = top_values(rng, with_optim=True) | {"shared": SHARED}
    below = [each for each in PACKAGED["defaults"] if not {*own, "experiment"} & set(each)]
    return {
        "main": text(rng, values, entries),
        "below": yaml.safe_dump(PACKAGED | {"defaults": below}),
        "spelt_out": "defaults: [below, main]",
    }


def setting_words(rng):
    words = []
    for _ in range(rng.randint(0, 4)):
        path = [rng.choice(["model", "data", "extra", "task"]), *["head"] * (rng.random() < 0.3)]
        ((key, value), *_) = node(rng, in_file=False).items()
        words.append(f"++{'.'.join(path)}.{key}={written(value)}")
    usual = ["seed=11", "optim.lr=1e-2", "shared.size=4", "shared.part.a=9", "~shared.part.n"]
    words += rng.sample([*usual, "+optim.amsgrad=true", "~task.size"], rng.randint(0, 2))
    return sorted(words, key=lambda word: word.partition("=")[0].count("."))


def by_hydra(case, folder):
    register_resolvers(TaskDeclaration())
    with hydra.initialize_config_dir(str(folder), version_base=None):
        name = "spelt_out" if case.has_primary else "packaged"
        config = hydra.compose(name, [*case.words, "hydra.searchpath=[pkg://trainer.conf]"])
    sections = {
        key: OmegaConf.to_container(config[key], resolve=True, throw_on_missing=True)
        for key in ("task", "optim", "sched")
    }
    return sections | {"seed": config.seed, "batch_size": config.train.batch_size}


def by_trainer(case, folder, words):
    context = ConfigContext((str(folder),), config_name="main" if case.has_primary else None)
    config = compose(words, context)
    sections = {key: getattr(config, key) for key in ("task", "optim", "sched", "seed")}
    return sections | {"batch_size": config.train.batch_size}


def test_config_trees_and_overrides_give_what_hydra_gives(tmp_path_factory):
    outcomes = Counter()

    @settings(max_examples=CASES, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True).map(make_case), st.booleans())
    def compare(case, without_plus):
        folder = tmp_path_factory.mktemp("conf")
        for name, content in (case.files | {"packaged": "defaults: [config]"}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.yaml").write_text(content)
        try:
            expected = by_hydra(case, folder)
        except (HydraException, OmegaConfBaseException):
            outcomes["refused by Hydra"] += 1
            return
        words = [word.lstrip("+") for word in case.words] if without_plus else case.words
        try:
            actual = by_trainer(case, folder, words)
        except TrainerError as refusal:
            if not REFUSALS.search(str(refusal)):
                raise
            outcomes["refused by the trainer"] += 1
            return
        # Unlike ==, the text tells 1 from true.
        assert yaml.safe_dump(actual) == yaml.safe_dump(expected)
        outcomes["compared"] += 1

    compare()
    assert outcomes["compared"] >= 0.75 * CASES, outcomes
