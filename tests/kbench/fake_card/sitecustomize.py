"""With this folder on PYTHONPATH, a process and all of its children see the fake GPU."""

import fake_card

fake_card.install()
