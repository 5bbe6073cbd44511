"""Hidden states for training speculative-decoding drafters.

`__init__.pyi` lists the whole public interface. Each name loads on first use, to import quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
