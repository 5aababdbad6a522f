"""Simulates federated learning and analytics on Apache Beam.

    import fedbeam

    run = fedbeam.simulate("task.yaml", "runs/a")

The names are listed in `__init__.pyi`. Each is imported when it is first used, since Beam and
TensorFlow take seconds to load. Beam's transforms are in `fedbeam.transforms`.
"""

import lazy_loader

__version__ = "0.3.0.dev0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
