"""``python -m mmreplay_cli``"""

from . import main

main()
