"""Conditions under which tests are skipped."""

import os

import pytest

posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell, signals, limits or links")
