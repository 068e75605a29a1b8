'''The training methods. Each module or folder here, except `base`, is the `--method` of its name.

To add one, add a file with one subclass of `PrivateMethod`, and edit nothing else. As `pairs.py`, this is
`--method pairs`:

    from dpclip.methods.base import PrivateMethod
    from dpclip.methods.base.contrastive import ContrastiveObjective
    from dpclip.privacy.plan import GroupPlan


    class Alignment(ContrastiveObjective):
        def losses(self, outputs, rows, terms):
            images, texts, _, _ = outputs
            yield -(images[:, 0] * texts).sum()


    class Pairs(PrivateMethod):
        """Pulls each image to its caption, in groups of about two units."""

        units_per_term = 2

        def create_plan(self, **sizes_and_budget):
            return GroupPlan.create(group_size=2, **sizes_and_budget)

        def objective(self, pairs, config, units, scratch):
            return Alignment(pairs, config)

        @property
        def releases(self):
            return super().releases | {"mechanism": "Each group's gradient is clipped, and the sum gets noise."}

Only `create_plan` is needed. The plan, from `dpclip.privacy`, says what a clipped term is, and so fixes the sensitivity
and ε. Without `objective`, a term's loss is the contrastive loss among its own pairs. The card quotes "mechanism".
The methods that ship keep their loss in a second file, and import it in `objective`, so that `dpclip plan` starts fast.
'''

import importlib
import inspect
import pkgutil

from dpclip.methods.base import Method


def _method_in(name: str) -> type[Method]:
    module = importlib.import_module(f"{__name__}.{name}")
    classes = [own for _, own in inspect.getmembers(module, inspect.isclass) if own.__module__ == module.__name__]
    methods = [own for own in classes if issubclass(own, Method)]
    if len(methods) != 1:
        raise ImportError(f"{module.__name__} must define exactly one subclass of Method. Put helpers in base/.")
    return methods[0]


METHODS = {module.name: _method_in(module.name) for module in pkgutil.iter_modules(__path__) if module.name != "base"}
