"""An open store: what it holds, how steps are appended to it, and how it is committed and recovered."""

from mmreplay.store.audit import Progress
from mmreplay.store.contents import Contents
from mmreplay.store.lineage import Lineage
from mmreplay.store.manifest import Manifest
from mmreplay.store.opening import StrPath, as_root
from mmreplay.store.store import Store
