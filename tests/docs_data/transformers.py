import pytest

from tests.docs_data import conversations


def prepare(folder):
    pytest.importorskip("transformers")
    conversations.prepare(folder)
