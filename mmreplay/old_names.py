"""Pickles name the modules that their classes were in. This keeps the names of earlier releases leading to them."""

import sys

from mmreplay import episode, mixture, view
from mmreplay.store import settings
from mmreplay.values import schema

_MOVED = {
    "mmreplay.sampling.episodes": episode,
    "mmreplay.sampling.mixing": mixture,
    "mmreplay.sampling.view": view,
    "mmreplay.schema": schema,
    "mmreplay.settings": settings,
}


def register() -> None:
    sys.modules.update(_MOVED)
