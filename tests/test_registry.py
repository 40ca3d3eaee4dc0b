import dataclasses
import subprocess
import sys
import textwrap

import pytest
import torch
from transformers import optimization

import trainer
from trainer.errors import ConfigError
from trainer.optim import FusedRAdam, build_optimizer
from trainer.registry import OPTIMIZERS, SCHEDULERS, TASKS
from trainer.utils.instantiate import import_object

LION = """
import torch

class Lion(torch.optim.SGD):
    pass
"""


@pytest.fixture
def optimizers():
    return dataclasses.replace(OPTIMIZERS, local=dict(OPTIMIZERS.local))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes files into a folder on the import path, and forgets their modules afterwards."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path)

    before = set(sys.modules)
    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in (vars(sys.modules[name]).get("__file__") or ""):
            del sys.modules[name]


def distribution(entry_points):
    return {
        "zoo-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: zoo\nVersion: 1.0\n",
        "zoo-1.0.dist-info/entry_points.txt": entry_points,
    }


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("Adafactor", "torch", torch.optim.Adafactor),
        ("torch:Adafactor", "torch", torch.optim.Adafactor),
        ("transformers:Adafactor", "transformers", optimization.Adafactor),
        ("FusedRAdam", "local", FusedRAdam),
        ("local:FusedRAdam", "local", FusedRAdam),
        ("torch.optim.SGD", "torch.optim", torch.optim.SGD),
    ],
)
def test_the_first_source_wins_unless_one_is_pinned(name, source, target):
    entry = OPTIMIZERS.resolve(name)
    assert (entry.source, entry.target) == (source, target)


@pytest.mark.parametrize(
    ("alias", "function"),
    [
        ("LinearWarmup", "get_linear_schedule_with_warmup"),
        ("ConstantWarmup", "get_constant_schedule_with_warmup"),
        ("Constant", "get_constant_schedule"),
        ("CosineWarmup", "get_cosine_schedule_with_warmup"),
        ("CosineWarmupWithRestarts", "get_cosine_with_hard_restarts_schedule_with_warmup"),
    ],
)
def test_aliases_name_the_functions_of_transformers(alias, function):
    for name in (alias, f"transformers:{alias}", function):
        assert SCHEDULERS.resolve(name).target is getattr(optimization, function)


def test_the_list_has_every_class_of_torch_and_no_placeholder():
    names = {entry.name for entry in [*OPTIMIZERS.entries(), *SCHEDULERS.entries()]}
    public = {*torch.optim.__all__, *torch.optim.lr_scheduler.__all__}
    assert {name for name in public if name[0].isupper()} - names == {"Optimizer", "LRScheduler"}
    assert not any("Dummy" in name or name == "get_scheduler" for name in names)


def test_every_listed_name_resolves_to_what_is_listed():
    for registry in (OPTIMIZERS, SCHEDULERS):
        for entry in registry.entries():
            assert registry.resolve(f"{entry.source}:{entry.name}") == entry


@pytest.mark.parametrize(
    ("registry", "name", "message"),
    [
        (OPTIMIZERS, "adamw", "Did you mean AdamW"),
        (OPTIMIZERS, "", "Unknown optimizer"),
        (OPTIMIZERS, "LayerWiseDummyOptimizer", "Unknown optimizer"),
        (OPTIMIZERS, "Optimizer", "Unknown optimizer"),
        (OPTIMIZERS, "local:SGD", "Unknown optimizer"),
        (OPTIMIZERS, "torhc:SGD", "Did you mean torch"),
        (OPTIMIZERS, "my_file:Lion", r"my_file\.Lion"),
        (OPTIMIZERS, "FusedLAMB", "apex, which is not installed"),
        (OPTIMIZERS, "no_such_module.Lion", "no module 'no_such_module'"),
        (OPTIMIZERS, "torch.optim.AdamV", "Did you mean Adam"),
        (OPTIMIZERS, "torch.optim", "not a class or function"),
        (OPTIMIZERS, "./my/file.py", "not a dotted path"),
        (SCHEDULERS, "LinearWarmUp", "Did you mean LinearWarmup"),
        (SCHEDULERS, "torch:LinearWarmup", "Unknown scheduler"),
        (TASKS, "clasify", "Did you mean classify"),
    ],
)
def test_a_wrong_name_is_explained(registry, name, message):
    with pytest.raises(ConfigError, match=message):
        registry.resolve(name)


def test_apex_comes_after_the_other_libraries_and_before_local_names(install):
    classes = "".join(
        f"class {name}(torch.optim.SGD): pass\n" for name in ("FusedLAMB", "SGD", "FusedRAdam")
    )
    install({"apex/__init__.py": "", "apex/optimizers.py": "import torch\n" + classes})
    sources = [OPTIMIZERS.resolve(name).source for name in ("SGD", "FusedLAMB", "FusedRAdam")]
    assert sources == ["torch", "apex", "apex"]


def test_a_dotted_path_imports_submodules(install):
    install({"zoo/__init__.py": "", "zoo/cats.py": LION})
    optimizer = build_optimizer(torch.nn.Linear(2, 2), {"name": "zoo.cats.Lion", "lr": 0.5})
    assert (type(optimizer).__name__, optimizer.defaults["lr"]) == ("Lion", 0.5)


def test_a_failure_inside_the_users_module_keeps_its_own_error(install):
    install({"zoo.py": "import a_missing_dependency"})
    with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
        import_object("zoo.Lion")


def test_a_class_of_the_running_script_can_be_named(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys.modules["__main__"], "Lion", FusedRAdam, raising=False)
    assert OPTIMIZERS.resolve("__main__.Lion").target is FusedRAdam


def test_each_form_of_the_decorator_registers_and_returns_the_class(optimizers):
    class Lion(torch.optim.SGD):
        pass

    assert optimizers.register(Lion) is Lion
    assert optimizers.register("Tiger")(Lion) is Lion
    assert optimizers.register("Puma", Lion) is Lion
    assert {optimizers.resolve(name).target for name in ("Lion", "Tiger", "Puma")} == {Lion}


@pytest.mark.parametrize("registry", [OPTIMIZERS, SCHEDULERS, TASKS], ids=lambda r: r.kind)
def test_the_public_decorators_reach_their_registry(registry, monkeypatch):
    monkeypatch.setattr(registry, "local", dict(registry.local))
    getattr(trainer, f"register_{registry.kind}")("Mine")(dict)
    assert registry.resolve("Mine").target is dict


@pytest.mark.parametrize(
    ("registry", "name", "winner"),
    [(OPTIMIZERS, "AdamW", "torch"), (SCHEDULERS, "LinearWarmup", "transformers")],
)
def test_registering_a_hidden_name_says_so(registry, name, winner):
    registry = dataclasses.replace(registry, local={})
    with pytest.warns(UserWarning, match=f"{winner} first.*local:{name}"):
        registry.register(name, dict)
    assert registry.resolve(name).source == winner
    assert registry.resolve(f"local:{name}").target is dict


def test_replacing_a_shipped_name_says_so(optimizers):
    with pytest.warns(UserWarning, match="replaces the shipped"):
        optimizers.register("FusedRAdam", dict)


@pytest.mark.parametrize("registry", [OPTIMIZERS, SCHEDULERS, TASKS], ids=lambda r: r.kind)
def test_an_installed_package_adds_names(registry, install):
    points = f"[trainer.{registry.kind}s]\nKing = zoo:Lion [extra]\n"
    install({"zoo.py": LION, **distribution(points)})
    entry = registry.resolve("King")
    assert (entry.source, entry.target.__name__) == ("local", "Lion")


def test_a_broken_plugin_does_not_hide_the_others(install):
    points = "[trainer.optimizers]\nKing = zoo:Lion\nDodo = extinct:Dodo\n"
    install({"zoo.py": LION, **distribution(points)})
    with pytest.warns(UserWarning, match="'Dodo' fails to load"):
        assert {"King", "AdamW"} <= {entry.name for entry in OPTIMIZERS.entries()}


def test_a_name_that_torch_has_or_a_pinned_one_imports_no_later_library(optimizers):
    optimizers.libraries = {**optimizers.libraries, "transformers": "cannot_be_imported"}
    assert optimizers.resolve("AdamW").source == "torch"
    assert optimizers.resolve("local:FusedRAdam").source == "local"
    with pytest.raises(ImportError):
        optimizers.resolve("FusedRAdam")


def test_the_registry_loads_without_torch():
    code = "import sys, trainer.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
