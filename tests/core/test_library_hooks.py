"""What Covey wraps in a script's libraries."""

from functools import partial
from types import ModuleType

from covey.core.hooks import best_model, compiled_opens, lightning


def test_a_release_that_lacks_what_is_wrapped_is_left_as_it_is():
    wraps = {
        best_model: best_model.wrap,
        compiled_opens: partial(compiled_opens.wrap, before_open=print),
        lightning: partial(lightning.wrap, nodes=2, workers=2, local=1, error=RuntimeError),
    }
    for hook, wrap in wraps.items():
        for name in hook.MODULES:
            module = ModuleType(name)
            wrap(module)
            assert vars(module) == vars(ModuleType(name))


def test_a_trainer_that_keeps_its_arguments_elsewhere_still_trains():
    module = ModuleType("transformers.trainer")
    module.Trainer = type("Trainer", (), {"train": lambda self, steps: steps})
    best_model.wrap(module)
    assert module.Trainer().train(steps=3) == 3
