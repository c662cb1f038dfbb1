"""The entry point of `python -m avalanche_esn_muc`."""

from avalanche_esn_muc.cli import main

raise SystemExit(main())
